# Processes on this machine. Each simulated node is its own group of processes.
name: local
