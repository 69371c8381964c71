"""What a program that `swe17 plan --hlo` wrote is made of."""

import collections

from swe17_jax.planning import hlo

_COLLECTIVES = ("all-", "reduce-scatter", "ragged-all-to-all", "collective-permute")
_VIEWS = ("parameter", "tuple", "get-tuple-element", "bitcast", "while", "conditional", "call")


def contents(path):
    program = list(hlo.instructions(path.read_text()))
    made = [each for each in program if not each.fused and each.opcode not in _VIEWS]

    def largest(instructions):
        return max((x for each in instructions for x in each.results), key=lambda x: x.bytes, default=None)

    return {
        "shapes": {x.shape for each in made for x in each.results},
        "kernels": collections.Counter(filter(None, map(hlo.kernel_name, program))),
        "loops": {trips for each in program for trips in each.loops},
        "buffer": largest(made),
        "copy": largest(each for each in made if each.opcode.startswith(("copy", "transpose"))),
        "collective": largest(each for each in made if each.opcode.startswith(_COLLECTIVES)),
        "generated": largest(each for each in program if hlo.kernel_name(each) == "generated matmul"),
        "sorted": largest(each for each in program if each.opcode == "sort"),
    }
