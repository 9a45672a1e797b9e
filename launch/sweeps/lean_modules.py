from iaf_jax.sweeps import Row, Sweep, control

# Ours, not a paper's. It needs no --small; give --config.train.steps or .minutes.
SWEEP = Sweep(
    "Each paper's module on the small lean network, beside its control",
    "custom",
    [
        Row("lean", "lean_small"),
        Row("control: the stage losses alone", "lean_iaf_small", {"model.focalisation": False}),
        Row("IAF block", "lean_iaf_small"),
        control("refl_lean_small"),
        Row("region module", "refl_lean_small"),
    ],
    columns=("miou", "oa", *(f"ipbm.original.{kind}" for kind in ("isa", "cba", "cia")), "steps_trained", "minutes"),
)
