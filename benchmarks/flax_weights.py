"""The same weights for Flax's cells."""


def flax_variables(kind, params):
    """The variables of Linen's "LSTM" or "GRU" that equal a jaxcells cell's `params`."""
    gates, size = ("ifgo" if kind == "LSTM" else "rzn"), params["weight_hh"].shape[1]
    variables = {}
    for index, gate in enumerate(gates):
        part = {name: value[index * size : (index + 1) * size] for name, value in params.items()}
        into, back = {"kernel": part["weight_ih"].T}, {"kernel": part["weight_hh"].T}
        if gate == "n":
            into["bias"], back["bias"] = part["bias_ih"], part["bias_hh"]
        else:
            (back if kind == "LSTM" else into)["bias"] = part["bias_ih"] + part["bias_hh"]
        variables |= {f"i{gate}": into, f"h{gate}": back}
    return {"params": variables}
