"""What the All heads and Sink tokens tabs must show, worked out one key at a time."""

import numpy as np
import torch
from numpy.testing import assert_allclose


def keys_of(step, layer, head):
    pairs = zip(step.origins[layer, head].tolist(), step.attention[layer, head], strict=True)
    return {origin: share for origin, share in pairs if origin >= 0}


def assert_gallery(gallery, trace, index, lead, places=slice(None)):
    steps, heads = trace[max(0, index - 31) : index + 1], trace.info.heads
    levels = np.reshape(gallery["levels"], (len(gallery["heads"]), len(steps), 32))
    oldest = min(at for step in steps for at in np.unique(step.origins) if at >= lead)
    for place in range(len(levels))[places]:
        head = divmod(int(gallery["heads"][place]), heads)
        expected, weights, distances = np.zeros((len(steps), 32)), [], []
        for line, step in enumerate(steps):
            for origin, share in keys_of(step, *head).items():
                later = 4 + (origin - oldest) * 28 // max(28, index + 1 - oldest)
                column = origin * 4 // lead if origin < lead else later
                level = 1 + 254 * (1 + np.log10(max(share, 1e-4)) / 4)
                expected[line, column] = max(expected[line, column], level)
                weights.append(share * (origin >= lead))
                distances.append(step.index - origin)
        assert_allclose(levels[place], expected, atol=0.9)
        assert_allclose(gallery["lookBack"][place], np.average(distances, weights=weights), 1e-2)
        mass = np.mean([step.sink_mass[head] for step in steps])
        assert_allclose(gallery["sinkMass"][place], mass, atol=1e-3)


def assert_sinks(sinks, trace, index, queries=32):
    info, now, steps = trace.info, trace[index], trace[index + 1 - queries : index + 1]
    held = {origin for origin in now.origins.ravel().tolist() if 0 <= origin <= index - 8}
    assert sinks["held"] == len(held)
    assert held >= set(sinks["origins"]) and len(sinks["origins"]) == min(96, len(held))
    names = "received", "keyNorms", "valueNorms"
    shown = [np.reshape(np.array(sinks[name], float), (info.layers, -1)) for name in names]
    seen = [(step.index, step.origins, step.attention) for step in steps]
    for column, origin in enumerate(sinks["origins"]):
        shares = [(x * (at == origin)).sum(-1).mean(1) for i, at, x in seen if i - origin >= 8]
        holds = now.origins == origin
        expected = np.where(holds.any((1, 2)), np.mean(shares, 0), np.nan)
        assert_allclose(shown[0][:, column], expected, atol=1e-4, rtol=1e-2)
        assert sinks["labels"][column] == trace[origin].label
        for layer in np.flatnonzero(holds.any(2).all(1)):
            norms = [each[layer][holds[layer]].mean() for each in (now.key_norms, now.value_norms)]
            assert_allclose([each[layer, column] for each in shown[1:]], norms, rtol=1e-2)


def hidden_sizes(model, ids):
    with torch.no_grad():
        output = model.hf_model(torch.tensor(ids)[None].long(), output_hidden_states=True)
    return torch.cat(output.hidden_states[:-1]).norm(dim=-1).numpy()
