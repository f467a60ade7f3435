"""Write a script that shows a failure to someone who has torch and the kernel, but not npu_kit."""
