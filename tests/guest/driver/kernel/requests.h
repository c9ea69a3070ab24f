/* What the stand-in libraries and the stand-in kernel module agree on. */
#pragma once
#include <linux/ioctl.h>

#define DRIVER_VERSION "580.65.06"
#define MAX_CARDS 8
#define MAX_CONTEXTS 16

struct cards {
	unsigned int count;
	struct address {
		unsigned int bus, slot;
	} address[MAX_CARDS]; /* by minor number */
};

struct contexts {
	unsigned int count;
	unsigned int pid[MAX_CONTEXTS];
};

/* For /dev/nvidiactl. */
#define LIST_CARDS _IOR('F', 1, struct cards)
/* For /dev/nvidiaN. A context ends with its open file at the latest. */
#define QUERY _IOR('F', 2, struct contexts)
#define MAKE_CONTEXT _IO('F', 3)
#define END_CONTEXT _IO('F', 4)
/* It needs root, and fails with EBUSY unless the caller's file is the only one that has the GPU open. */
#define RESET _IO('F', 5)
