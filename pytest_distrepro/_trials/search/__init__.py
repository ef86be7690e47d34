"""`distrepro search`: finds the configurations of a program that fail, and the simplest of them.

An *axis* is one thing that can vary, such as the number of ranks. A *configuration* has a value
for each axis. A *workload* turns configurations into jobs. Only `workloads/` knows what the axes
mean, so only it may import `lora`.
"""
