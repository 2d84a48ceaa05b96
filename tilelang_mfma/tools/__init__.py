"""What people look at: pictures of layouts, the kernel report and the command line."""
