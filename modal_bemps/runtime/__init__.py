"""Devices, seeds, memory blocks, atomic writes, parallel jobs and progress bars."""
