"""The machine around the maths: devices, seeds, memory blocks and progress bars."""
