"""What `check` needs from any torch device, and how a kernel is launched on one."""
