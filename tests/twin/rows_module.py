"""What people do to an `nn.Module`."""

import copy

from tests import tiny
from tests.twin.table import row


@row()
def deepcopy(side):
    model = side.load()
    clone, before = copy.deepcopy(model), tiny.logits(model)
    tiny.disturb(model)
    return tiny.logits(clone), tiny.logits(clone).equal(before)
