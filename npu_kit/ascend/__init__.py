"""Everything that is particular to Huawei's Ascend NPUs: the backend, the fused ops, the emulator and the stand-in."""
