"""How well are steps predicted? python benchmarks/prediction.py POLLUX_CSV...

The files hold Pollux's traces: model, gradient_mib, batch_per_gpu, gpus, nodes, compute_s and step_s. Each model is
predicted from its one-GPU times, with links fitted on the other models alone.
"""

import sys

import pandas as pd

from scalesweep.analysis import fit_links, predict, predict_steps


def along_the_trend(row):
    one = pd.DataFrame({"gpus": [1], "samples_per_s": [1 / row.compute_s]})
    return row.gpus / predict(one, [row.gpus], row.gpus // row.nodes)["samples_per_s"].iloc[0]


def errors(traces, with_trend=True):
    rows = []
    for name, own in traces.query("gpus > 1").groupby("model"):
        found = predict_steps(own.drop(columns="step_s"), fit_links(traces[traces["model"] != name]))
        steps = {"modelled": found["step_s"], "linear": own["compute_s"]}
        steps |= {"trend": own.apply(along_the_trend, axis=1)} if with_trend else {}
        held = own["step_s"].between(found["step_s_low"], found["step_s_high"])
        rows.append(
            pd.DataFrame({method: (step / own["step_s"] - 1).abs() for method, step in steps.items()}).assign(
                model=name,
                across=own["nodes"] > 1,
                held=held,
                width=(found["step_s_high"] - found["step_s_low"]) / found["step_s"],
            )
        )
    return pd.concat(rows)


if __name__ == "__main__":
    found = errors(pd.concat(map(pd.read_csv, sys.argv[1:]), ignore_index=True))
    summed = dict.fromkeys(["modelled", "linear", "trend", "width"], "median") | {"held": "mean"}
    for keys in (["model"], ["across"], lambda _: "all"):
        print((100 * found.groupby(keys).agg(summed)).round(1).to_string(), end="\n\n")
