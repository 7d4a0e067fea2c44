"""What each system is compared with. `commands.baseline` runs one as a whole process."""
