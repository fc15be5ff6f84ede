"""Rules that rename and rearrange tensors, and the sets of them that ship with isotrain."""
