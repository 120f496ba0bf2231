"""RWKV in float64 NumPy, a token at a time, on BlinkDL's tensors. It shares no code with zoo."""

import numpy as np

from tests.support.edit import Edit


def logits(tensors, tokens, edit=None):
    edit = edit or Edit()
    z = {
        name: np.float64(x).squeeze((0, 1)) if x.shape[:2] == (1, 1) else np.float64(x)
        for name, x in tensors.items()
    }
    layers = [
        {name.split(".", 2)[2]: x for name, x in z.items() if name.startswith(f"blocks.{i}.")}
        for i in range(sum(name.endswith("ln1.weight") for name in z))
    ]
    memories, out = [{"att": 0, "ffn": 0, "s": w.get("att.time_state", 0), "past": []} for w in layers], []
    for token in tokens:
        x, shared = edit.entering(_norm(z["emb.weight"][token], z, "blocks.0.ln0")), {}
        for i, (w, memory) in enumerate(zip(layers, memories, strict=True)):
            now = _norm(x, w, "ln1")
            mixer = _v7 if "att.r_k" in w else _v5_v6 if "att.ln_x.weight" in w else _v4
            y = w["att.output.weight"] @ mixer(w, _mixer(w, "att", now, memory["att"]), memory, shared)
            x = x + edit.entering(y)
            memory["att"], now = now, _norm(x, w, "ln2")
            mix = _mixer(w, "ffn", now, memory["ffn"])
            y = w["ffn.value.weight"] @ np.maximum(w["ffn.key.weight"] @ mix("k"), 0) ** 2
            y = y if "att.r_k" in w else y * _sigmoid(w["ffn.receptance.weight"] @ mix("r"))
            x = edit.after(i, x + edit.entering(y))
            memory["ffn"] = now
        out.append(z["head.weight"] @ _norm(x, z, "ln_out"))
    return np.array(out)


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _norm(x, w, name, eps=1e-5):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return x.ravel() * w[f"{name}.weight"] + w[f"{name}.bias"]


def _mixer(w, part, now, before):
    def mix(c):
        if f"{part}.time_mix_{c}" in w:
            return now * w[f"{part}.time_mix_{c}"] + before * (1 - w[f"{part}.time_mix_{c}"])
        share = w.get(f"{part}.x_{c}", w.get(f"{part}.time_maa_{c}"))
        if part == "att" and "att.time_maa_x" in w and c != "x":
            i = "wkvrg".index(c)
            share = (
                share + np.tanh(mix("x") @ w["att.time_maa_w1"]).reshape(5, -1)[i] @ w["att.time_maa_w2"][i]
            )
        return now + (before - now) * share

    return mix


def _rkv(w, mix):
    return (w[f"att.{name}.weight"] @ mix(name[0]) for name in ("receptance", "key", "value"))


def _v4(w, mix, memory, shared):
    r, k, v = _rkv(w, mix)
    ages = np.arange(len(memory["past"]))[::-1]
    scores = [
        old - age * np.exp(w["att.time_decay"]) for age, (old, _) in zip(ages, memory["past"], strict=True)
    ]
    scores = np.array([*scores, k + w["att.time_first"]])
    memory["past"].append((k, v))
    weights = np.exp(scores - np.logaddexp.reduce(scores))
    return _sigmoid(r) * (weights * [value for _, value in memory["past"]]).sum(0)


def _v5_v6(w, mix, memory, shared):
    bonus = w["att.time_faaaa"] if "att.time_faaaa" in w else np.exp(w["att.time_first"])
    heads, decay = len(bonus), w["att.time_decay"]
    if "att.time_decay_w1" in w:
        decay = decay + np.tanh(mix("w") @ w["att.time_decay_w1"]) @ w["att.time_decay_w2"]
    r, k, v = (x.reshape(heads, -1) for x in _rkv(w, mix))
    new = np.einsum("hv,hk->hvk", v, k)
    y = np.einsum("hvk,hk->hv", memory["s"] + new * bonus.reshape(heads, 1, -1), r)
    memory["s"] = memory["s"] * np.exp(-np.exp(decay.reshape(heads, 1, -1))) + new
    y = _norm(y, w, "att.ln_x", 64e-5)
    gate = w["att.gate.weight"] @ mix("g") if "att.gate.weight" in w else None
    return y if gate is None else y * gate * _sigmoid(gate)


def _v7(w, mix, memory, shared):
    r, k, v = _rkv(w, mix)
    decay = np.exp(-np.exp(-0.5) * _sigmoid(w["att.w0"] + np.tanh(mix("w") @ w["att.w1"]) @ w["att.w2"]))
    a = _sigmoid(w["att.a0"] + mix("a") @ w["att.a1"] @ w["att.a2"])
    if "v" in shared:
        v = v + (shared["v"] - v) * _sigmoid(w["att.v0"] + mix("v") @ w["att.v1"] @ w["att.v2"])
    shared.setdefault("v", v)
    vectors = r, k * w["att.k_k"], k * (1 + (a - 1) * w["att.k_a"]), v, a, decay
    r, unit, k, v, a, decay = (x.reshape(w["att.r_k"].shape) for x in vectors)
    unit = unit / np.maximum(np.linalg.norm(unit, axis=-1, keepdims=True), 1e-12)
    transition = decay[:, None] * np.eye(r.shape[1]) - np.einsum("hi,hj->hij", unit, unit * a)
    memory["s"] = (memory["s"] + 0 * transition) @ transition + np.einsum("hv,hk->hvk", v, k)
    y = _norm(np.einsum("hvk,hk->hv", memory["s"], r), w, "att.ln_x", 64e-5)
    y = y + ((r * k * w["att.r_k"]).sum(-1, keepdims=True) * v).ravel()
    return y * (_sigmoid(mix("g") @ w["att.g1"]) @ w["att.g2"])
