"""The statements of a random `forward`, as templates.

{a}, {b} and {c} are tensors, {m} is one of bools, and {f} is {a} with the shape of `x`. {d} and {e}
are axes, {n} is an integer that may come from a shape, {k} a number, and {t} a type.
"""

import re


def _templates(text):
    return [each.strip() for each in re.split("[;\n]", text) if each.strip()]


def _spelled(names, *forms):
    return [form.replace("OP", name) for name in names.split() for form in forms]


_UNARY = "abs exp log sqrt rsqrt tanh sigmoid erf sin cos relu neg negative square reciprocal"
_BINARY = "add sub subtract mul multiply div divide true_divide eq ne lt le gt ge"

ELEMENTWISE = [
    *_spelled(_UNARY, "{a}.OP()", "torch.OP({a})", "torch.OP(input={a})"),
    *_spelled(_BINARY, "{a}.OP({b})", "torch.OP({a}, other={k})", "torch.OP({k}, {a})"),
    *_spelled("+ - * / + - * == != < <= > >=", "{a} OP {b}", "{a} OP {k}", "{k} OP {a}"),
    *_spelled("silu gelu relu leaky_relu hardtanh relu6", "F.OP({a})", "F.OP({a})"),
    *_spelled("float half bfloat16 bool long double cpu", "{a}.OP()"),
    *_spelled("zeros_like ones_like", "torch.OP({a})", "torch.OP({a}, dtype={t})"),
    *_spelled("zeros ones", "torch.OP({n}, {n})", "{a}.new_OP({b}.shape)", "torch.OP(())"),
    *_templates("""
        -{a}; ~{m}; {m}.logical_not(); {a} * self.gain; {a} + self.gain; {a} * self.scalar
        torch.add({a}, {b}, alpha={k}); {a}.sub({b}, alpha={k}); torch.rsub({a}, {b}, alpha={k})
        torch.maximum({a}, {b}); {a}.minimum({b}); torch.maximum({k}, {a}); {a}.pow({k})
        {a} ** 2; {a} ** 3; {a} ** 0.5; {a}.pow(-0.5); torch.pow({a}, -1); {a} * {m}
        F.gelu({a}, approximate="tanh"); F.leaky_relu({a}, {k}); F.hardtanh({a}, {k}, {k})
        {a}.clamp({k}, {k}); {a}.clip(max={k}); {a}.clamp_min({k}); torch.clamp_max({a}, {k})
        {a}.masked_fill({m}, {k}); torch.where({m}, {a}, {b}); torch.where({m}, {k}, {a})
        {a}.where({m}, {k}); F.dropout({a}, 0.5, False); F.dropout({a}, 0.0, inplace=True)
        {a}.to({t}); {a}.to({b}); {a}.to("cpu", {t}); {a}.to({b}.device, dtype={t})
        {a}.to({t}, copy=True); {a}.type({t}); {a}.type_as({b}); torch.full_like({a}, {k})
        torch.full({a}.shape, {k}); torch.full(({n},), {k}, dtype={t})
    """),
]
ROWS = [
    *_spelled("sum mean amax var std", "{a}.OP({d})", "torch.OP({a}, dim=-1, keepdim=True)"),
    *_spelled("softmax log_softmax", "{a}.OP({d})", "F.OP({a}, -1)", "torch.OP({a}, -1, {t})"),
    *_templates("""
        {a}.sum([{d}], True, dtype={t}); {a}.mean(-1, dtype={t}); {a}.var(-1, False, True)
        {a}.std(-1, correction={n}); {a}.norm(dim=-1); F.normalize({a}, dim={d})
        torch.linalg.vector_norm({a}, 2, {d}, True); self.norm({a}); self.norm({f})
        F.layer_norm({a}, {a}.shape[-1:]); F.layer_norm({a}, [{n}], None, self.gain, 0.1)
        F.rms_norm({a}, {a}.shape[-1:]); F.rms_norm({a}, self.gain.shape, self.gain, 1e-3)
        self.table(i); F.embedding(i, {a}); self.table(i[:, -1]); self.table(i.t().int())
    """),
]
VIEWS = _templates("""
    {a}.view(-1); {a}.view({n}, -1); {a}.view(-1, {a}.size(-1)); {a}.view(*{a}.shape[:-1], 2, -1)
    {a}.reshape(-1, {n}); torch.reshape({a}, ({a}.shape[0], -1)); {a}.reshape(shape={b}.shape)
    {a}.reshape({a}.shape[::-1]); {a}.view_as({b}); {a}.reshape_as({b}); torch.reshape({a}, 1, -1)
    {a}.flatten(); {a}.flatten({d}); torch.flatten({a}, {d}, {e}); {a}.unflatten({d}, (-1, {n}))
    {a}.transpose({d}, {e}); {a}.transpose(1, 2); torch.swapaxes({a}, {d}, {e}); {a}.t(); {a}.mT
    {a}.swapdims(0, 1); {a}.permute(2, 0, 1); torch.permute({a}, (0, 3, 1, 2)); {a}.data
    {a}.unsqueeze({d}); {a}.squeeze(); {a}.squeeze({d}); {a}.expand_as({b}); {a}.detach()
    {a}.expand({n}, *{a}.shape); {a}[..., None].expand(*{a}.shape, {n}); {a}.broadcast_to({b}.shape)
    {a}[{n}]; {a}[:, {n}]; {a}[{n}:]; {a}[:, :{n}]; {a}[..., {n}:{n}]; {a}[..., ::2]; {a}[:, -1:]
    {a}[None]; {a}[:, None]; {a}[:]; {a}[..., :1]; {a}[..., {n}::{n}]; {a}.select({d}, {n})
    {a}.narrow({d}, {n}, {n}); {a}.unbind({d})[-1]; {a}.split({n}, {d})[-1]; {a}.chunk(2, -1)[1]
    {a}.chunk({n}, dim={d})[0]; {a}.split([1, {a}.shape[-1] - 1], -1)[1]; {a}.contiguous()
    {a}.clone(); {a}.clone(memory_format=torch.contiguous_format); {a}.mT.contiguous()
    torch.cat([{a}, {b}], {d}); torch.cat(({a}, {a}), dim={d}); torch.concat([{a}, {b}, {c}], -1)
    torch.concatenate([{a}]); torch.stack([{a}, {b}], {d}); torch.stack(({a}, -{a}), dim=-1)
    torch.cat([-{a}[..., {n}:], {a}[..., :{n}]], -1); torch.cat([{a}, {a} * 2], 1)[:, {a}.size(1):]
    {a} if {b}.shape[{d}] > {n} else {c}; {a} if {b}.is_contiguous() else {c}
    {a} if {b}.ndim == {n} or {b}.dtype is {t} else {c}; {a} if {b}.numel() % 2 else {c}
""")
IN_PLACE = [
    *_spelled("abs exp tanh sigmoid relu neg square", "{a}.OP_()"),
    *_spelled("add sub mul div copy", "{a}.OP_({b})", "{a}.OP_({a}.mT)", "{a}[0].OP_({b}[-1])"),
    *_spelled("iadd isub imul itruediv", "operator.OP({a}, {b})", "operator.OP({a}, {k})"),
    *_templates("""
        F.relu({a}, inplace=True); F.silu({a}, True); F.hardtanh({a}, inplace=True); {a}.pow_(2)
        F.leaky_relu_({a}); {a}.clamp_({k}); {a}.masked_fill_({m}, {k}); {m}.logical_not_()
        {a}.mT.mul_({k}); {a}.view(-1).add_({k}); {a}[..., ::2].neg_(); {a}.zero_(); {a}.gt_({k})
        {a}.fill_({k}); {a}.tril_(); {a}.cumsum_({d}); operator.setitem({a}, (..., 0), {k}) or {a}
    """),
]
PIECES = _templates("""
    {a}.cumsum({d}); {a}.flip({d}); {a}.tril(); {a}.sum(); {a}.max({d}).values; F.softplus({a})
    {a}.diagonal(); {a}.movedim({d}, {e}); {a}.unfold({d}, 2, 1); {a}.roll(1, {d}); {m} & {m}
    torch.arange({n}); {a}[[0]]; {a}.repeat_interleave(2, {d}); F.pad({a}, (1, 0)); i + 1; +{a}
    torch.broadcast_tensors({a}, {b})[1]; {a}.double().to({t}); torch.tensor({k}); {a}.ravel()
    self.gain.to(torch.float32, False) * {a}; torch.atleast_2d({a}); {a}.isnan()
""")
PRODUCTS = _templates("""
    self.square({a}); self.square({f}); self.wide({a}); self.wide({f}); F.gelu(self.wide({f}))
    self.square({a}).relu_(); F.silu(self.wide({a})); F.linear({a}, {b}); {a} @ {b}; {a} @ {b}.mT
    F.linear({a}, self.matrix, self.gain); {a}.matmul(self.matrix); torch.matmul({a}.mT, {b})
    self.matrix @ {f}.mT; torch.mm({a}, {b}.t()); {a}.bmm({b}.mT); ({a} @ self.matrix).relu()
    torch.addmm(self.gain, {a}.flatten(0, -2), self.matrix); {a}[0].addmm({b}[0], self.matrix)
    torch.addmm({a}, {b}, self.matrix, beta={k}, alpha={k}); {a}[..., :1].baddbmm({b}, {c}.mT)
    torch.baddbmm({a}, {b}, self.matrix.expand(len({b}), -1, -1), beta={k}, alpha={k})
    torch.einsum("bld,bmd->blm", {a}, {b}); torch.einsum("bld,bmd->mbl", {a}, {b})
    torch.einsum("bld,de->elb", {a}, self.matrix); torch.einsum("bld,bld->lb", [{a}, {b}])
    torch.einsum("bld,ed->bel", {a}, self.matrix); torch.einsum("bld,d->lbd", {a}, self.gain)
""")
ATTENTION = [
    f"F.scaled_dot_product_attention({operands}, {options})"
    for operands in _templates("""
        {a}, {b}, {c}; {f}, {f}, {f}; heads({f}), heads({f}), heads({f})
        heads({a}), heads({b}), heads({b}); heads({f}).contiguous(), heads({f}).clone(), heads({f})
        heads({f}), repeated(heads({f})[:, :2]), repeated(heads({f})[:, 2:])
        heads({f}), heads({f})[:, :2], heads({f})[:, 2:]; heads({f})[:, :, -1:], *[heads({f})] * 2
        heads({f}), heads({f})[:1, :1], heads({f})[:1, :1]; *[heads({f})] * 2, heads({f})[..., :1]
    """)
    for options in _templates("""
        None; is_causal=True; scale={k}; enable_gqa=True; {m}; {a}; m; m[0]; m[:, None]
        m[:, None, :1], enable_gqa=True; is_causal=True, enable_gqa=True; m[0], is_causal=True
        torch.zeros_like(m, dtype=x.dtype).masked_fill(~m, -torch.inf)[:, None]
    """)
]

FAMILIES = [ELEMENTWISE, ROWS, VIEWS, IN_PLACE, PIECES, PRODUCTS, ATTENTION]
FREQUENCIES = [10, 4, 10, 4, 2, 4, 2]

NUMBERS = _templates("""
    0; 1; 2; -1; 0.5; -0.3; 1.7; 3.0; 0.1; 2; 0.25; True; 1e5; 1e-9; -torch.inf; torch.nan
    x.shape[1]; {a}.size(-1); x.shape[-1] ** -0.5
""")
INTEGERS = _templates("""
    0; 1; 1; 2; 2; 3; 4; -1; -2; x.shape[0]; x.shape[1]; x.size(1) - 1; x.shape[1] // 2; len({a})
    {a}.shape[{d}]; {a}.shape[-1] // 2; -y.shape[1]; x.shape[0] * x.shape[1]; x.shape[1] % 3
""")
TYPES = _spelled("float32 float32 bfloat16 float16 bool float64 int64", "torch.OP")
