"""The distributed runtime: rendezvous, process groups, the device mesh and the watchdog."""
