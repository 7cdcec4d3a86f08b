"""Every operation that has a Triton kernel, under one name that the back end loads on first use."""

from kvferry.kernels.cuda.fused import delta_net, experts, launch, product, top_p


class Library:
    norm = staticmethod(launch.norm)
    add_and_norm = staticmethod(launch.add_and_norm)
    activate = staticmethod(launch.activate)
    multiply = staticmethod(launch.multiply)
    rotate_and_cache = staticmethod(launch.rotate_and_cache)
    sample = staticmethod(launch.sample)
    unsorted_draws = staticmethod(top_p.unsorted_draws)
    invariant_linear = staticmethod(product.invariant_linear)
    experts = staticmethod(experts.experts)
    delta_net = staticmethod(delta_net.delta_net)
