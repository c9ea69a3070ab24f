/*
 * Stands in for NVIDIA's kernel module: its device numbers, its files in /proc, its kernel lines, its hangs and its resets.
 * Like the real one, it makes no device file. The tests steer it through /sys/module/nvidia/parameters.
 */
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/uaccess.h>

#include "requests.h"

#define NVIDIA_MAJOR 195
#define CONTROL_MINOR 255

static struct cards cards;
static struct {
	struct file *file;
	struct pid *owner;
} contexts[MAX_CONTEXTS];
static DEFINE_MUTEX(contexts_lock);
static atomic_t open_files[CONTROL_MINOR + 1];

/* How often each minor number was reset. */
static unsigned int resets[MAX_CARDS];
module_param_array(resets, uint, &cards.count, 0444);

/* A driver that is loaded again may number the same cards in another order. */
static bool reverse_order;
module_param(reverse_order, bool, 0444);

/* It leaves out the line about its loading, so that a test can have that line come late. */
static bool silent;
module_param(silent, bool, 0444);

/* Each has a bit for each minor number, but for hung_starts, which has only the first. */
static unsigned int hung_starts, hung_queries, hung_contexts;
static DECLARE_WAIT_QUEUE_HEAD(hangs_changed);

static int set_hangs(const char *text, const struct kernel_param *parameter)
{
	int error = param_set_uint(text, parameter);

	wake_up_all(&hangs_changed);
	return error;
}

static const struct kernel_param_ops hang_ops = { .set = set_hangs, .get = param_get_uint };
module_param_cb(hung_starts, &hang_ops, &hung_starts, 0644);
module_param_cb(hung_queries, &hang_ops, &hung_queries, 0644);
module_param_cb(hung_contexts, &hang_ops, &hung_contexts, 0644);

/* What is written to this parameter becomes a line that the kernel itself wrote. */
static int say(const char *text, const struct kernel_param *parameter)
{
	printk(KERN_ERR "%.*s\n", (int)strcspn(text, "\n"), text);
	return 0;
}

static const struct kernel_param_ops say_ops = { .set = say };
module_param_cb(say, &say_ops, NULL, 0200);

/* No signal ends this wait, not even SIGKILL. The tests find it by its name in /proc/PID/task/TID/wchan. */
static noinline void stay_in_driver(unsigned int *hangs, unsigned int bit)
{
	wait_event(hangs_changed, !(READ_ONCE(*hangs) & BIT(bit)));
}

static unsigned int minor_of(struct file *file)
{
	return iminor(file_inode(file));
}

static long list_contexts(unsigned int minor, void __user *answer)
{
	struct contexts found = {};
	int place;

	mutex_lock(&contexts_lock);
	for (place = 0; place < MAX_CONTEXTS; place++) {
		/* A process of another pid namespace has no number here, and is left out. */
		if (contexts[place].file && minor_of(contexts[place].file) == minor && pid_vnr(contexts[place].owner))
			found.pid[found.count++] = pid_vnr(contexts[place].owner);
	}
	mutex_unlock(&contexts_lock);
	return copy_to_user(answer, &found, sizeof(found)) ? -EFAULT : 0;
}

static long make_context(struct file *file)
{
	int place;

	mutex_lock(&contexts_lock);
	for (place = 0; place < MAX_CONTEXTS; place++) {
		if (!contexts[place].file) {
			contexts[place].file = file;
			contexts[place].owner = get_pid(task_tgid(current));
			break;
		}
	}
	mutex_unlock(&contexts_lock);
	return place < MAX_CONTEXTS ? 0 : -ENOMEM;
}

static int end_contexts(struct file *file)
{
	int place;

	mutex_lock(&contexts_lock);
	for (place = 0; place < MAX_CONTEXTS; place++) {
		if (contexts[place].file == file) {
			contexts[place].file = NULL;
			put_pid(contexts[place].owner);
		}
	}
	mutex_unlock(&contexts_lock);
	return 0;
}

static long reset(unsigned int minor)
{
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (atomic_read(&open_files[minor]) > 1)
		return -EBUSY;
	resets[minor]++;
	return 0;
}

static long nvidia_ioctl(struct file *file, unsigned int request, unsigned long argument)
{
	unsigned int minor = minor_of(file);

	if ((minor == CONTROL_MINOR) != (request == LIST_CARDS))
		return -EINVAL;
	switch (request) {
	case LIST_CARDS:
		stay_in_driver(&hung_starts, 0);
		return copy_to_user((void __user *)argument, &cards, sizeof(cards)) ? -EFAULT : 0;
	case QUERY:
		stay_in_driver(&hung_queries, minor);
		return list_contexts(minor, (void __user *)argument);
	case MAKE_CONTEXT:
		stay_in_driver(&hung_contexts, minor);
		return make_context(file);
	case END_CONTEXT:
		return end_contexts(file);
	case RESET:
		return reset(minor);
	}
	return -EINVAL;
}

static int nvidia_open(struct inode *inode, struct file *file)
{
	if (iminor(inode) != CONTROL_MINOR && iminor(inode) >= cards.count)
		return -ENODEV;
	atomic_inc(&open_files[iminor(inode)]);
	return 0;
}

static int nvidia_release(struct inode *inode, struct file *file)
{
	atomic_dec(&open_files[iminor(inode)]);
	return end_contexts(file);
}

static const struct file_operations operations = {
	.owner = THIS_MODULE, .open = nvidia_open, .release = nvidia_release, .unlocked_ioctl = nvidia_ioctl
};

static int add_card(struct pci_dev *card, const struct pci_device_id *id)
{
	if (cards.count == MAX_CARDS)
		return -ENOSPC;
	cards.address[cards.count++] = (struct address){ card->bus->number, PCI_SLOT(card->devfn) };
	return 0;
}

static const struct pci_device_id ids[] = { { PCI_DEVICE(PCI_VENDOR_ID_NVIDIA, PCI_ANY_ID) }, {} };
static struct pci_driver driver = { .name = "nvidia", .id_table = ids, .probe = add_card };

static int show_text(struct seq_file *file, void *unused)
{
	seq_puts(file, file->private);
	return 0;
}

static int __init nvidia_init(void)
{
	struct proc_dir_entry *folder;
	int error = pci_register_driver(&driver);

	if (error)
		return error;
	if (reverse_order)
		swap(cards.address[0], cards.address[1]);
	error = register_chrdev(NVIDIA_MAJOR, "nvidia", &operations);
	if (error) {
		pci_unregister_driver(&driver);
		return error;
	}
	folder = proc_mkdir("driver/nvidia", NULL);
	proc_create_single_data("version", 0444, folder, show_text,
				"NVRM version: NVIDIA UNIX x86_64 Kernel Module  " DRIVER_VERSION "\n");
	proc_create_single_data("params", 0444, folder, show_text,
				"ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n");
	if (!silent)
		printk(KERN_WARNING "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  " DRIVER_VERSION "\n");
	return 0;
}

static void __exit nvidia_exit(void)
{
	remove_proc_subtree("driver/nvidia", NULL);
	unregister_chrdev(NVIDIA_MAJOR, "nvidia");
	pci_unregister_driver(&driver);
}

module_init(nvidia_init);
module_exit(nvidia_exit);
MODULE_VERSION(DRIVER_VERSION);
MODULE_LICENSE("GPL");
