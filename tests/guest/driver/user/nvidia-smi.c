/*
 * Stands in for `nvidia-smi -L` and `nvidia-smi -i ADDRESS -r`.
 * Like the real one, it has the driver loaded and its device files made on the way.
 */
#include <errno.h>
#include <nvml.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#include "devices.h"

static int list(void)
{
	nvmlDevice_t device;
	for (unsigned int index = 0; nvmlDeviceGetHandleByIndex(index, &device) == NVML_SUCCESS; index++) {
		char name[NVML_DEVICE_NAME_BUFFER_SIZE], uuid[NVML_DEVICE_UUID_BUFFER_SIZE];
		nvmlDeviceGetName(device, name, sizeof(name));
		nvmlDeviceGetUUID(device, uuid, sizeof(uuid));
		printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
	}
	return 0;
}

static int reset(const char *wanted)
{
	nvmlDevice_t device;
	for (unsigned int index = 0; nvmlDeviceGetHandleByIndex(index, &device) == NVML_SUCCESS; index++) {
		struct gpu *gpu = (struct gpu *)device;
		char address[32];
		sprintf(address, "0000:%02x:%02x.0", gpu->address.bus, gpu->address.slot);
		if (strcmp(address, wanted))
			continue;
		if (ioctl(gpu->file, RESET)) {
			printf("GPU %s: %s\n", address, errno == EBUSY ? "In use by another client" : "Insufficient Permissions");
			return 255;
		}
		printf("GPU %s was successfully reset.\n", address);
		return 0;
	}
	puts("No devices were found");
	return 6;
}

int main(int count, char **arguments)
{
	int lists = count == 2 && !strcmp(arguments[1], "-L");
	if (!lists && (count != 4 || strcmp(arguments[1], "-i") || strcmp(arguments[3], "-r"))) {
		fputs("This stand-in for nvidia-smi knows only -L, and -i ADDRESS -r.\n", stderr);
		return 2;
	}
	nvmlReturn_t error = nvmlInit();
	if (error) {
		puts("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
		return error;
	}
	return lists ? list() : reset(arguments[2]);
}
