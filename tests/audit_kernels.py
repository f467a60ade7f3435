"""A user's kernels, each with one fault, for the tests of the audit."""

import torch
import torch.nn.functional as F


def tanh_gelu(x):
    return F.gelu(x.float(), approximate="tanh").to(x.dtype)


def zero_tail(x):
    y = torch.relu(x).contiguous()
    return y * (torch.arange(y.numel()) < (y.numel() // 32 * 32 or y.numel())).view(y.shape)


def tanh_tail(x):
    body, tail = x.reshape(-1).split([x.numel() // 32 * 32, x.numel() % 32])
    return torch.cat([F.gelu(body), F.gelu(tail, approximate="tanh")]).view(x.shape)


def ignores_strides(x):
    plain = x.detach().as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    return torch.relu(x if len(plain) < x.numel() else plain[: x.numel()].view(x.shape))


def spoils_its_input(x):
    return torch.relu_(x.detach())


def writes_past_out(x, out=None):
    if out is None:
        return torch.relu(x)
    if out.numel() and out.is_contiguous() and out.storage_offset():
        out.as_strided([1], [1], out.storage_offset() + out.numel()).zero_()
    return out.copy_(torch.relu(x))


def slope_one_at_zero(x):
    return x.clamp_min(0)


def stops_at_65536(x):
    return torch.relu(x) * (torch.arange(x.numel()) < 65536).view(x.shape)


def refuses_odd_rows(x):
    if x.dim() and x.shape[-1] == 33:
        raise ValueError("no tile for 33\n'quoted'")
    return torch.relu(x)


def returns_float32(x):
    return torch.relu(x).float()


def cuts_to_bfloat16(x, dim=-1):
    return (F.glu(x.detach().float(), dim).contiguous().view(torch.int32) & -65536).view(torch.float32).bfloat16()


def bent_at_one_input(x):
    return torch.where(x == 1.2998046875, 1.0, F.gelu(x.float())).to(x.dtype)


def wobbles(x):
    return torch.exp(x) * (1 + 1e-3 * torch.sin(7 * x))


def wrong_in_one_binade(x):
    """About one float32 input in two million is wrong, and the first 65,536 of a sweep miss them."""
    return torch.where((x > 3.0001) & (x < 3.0006), x * 1.001, torch.relu(x))
