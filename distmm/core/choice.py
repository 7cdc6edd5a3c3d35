"""The kernel that a call takes as things stand, for `explain` and `record`."""

from distmm.kernels import select
from distmm.kernels.call import GroupCall, MatmulCall


def of_call(call: MatmulCall) -> select.Explanation:
    choice = select.explain(call)
    if isinstance(call, GroupCall) and choice.kernel and (reason := _lacks_room(call)):
        with (call.comm.node or call.comm).falling_back(reason):
            return select.explain(call)
    return choice


def why_it_falls_back(choice: select.Explanation) -> str | None:
    if not choice.fallback:
        return None
    reasons = dict.fromkeys(reason for _, reason in choice.declined)
    return "; ".join(reasons) or "no fused kernel is registered for this device"


def _lacks_room(call: GroupCall) -> str | None:
    """Why the workspace failed to grow for a call as large, unless it has grown since."""
    link = call.comm.node_link
    if link is None or link.fabric.refusal is None:
        return None
    (refused, reason), capacity = link.fabric.refusal, link.fabric.workspace.capacity
    needs = (part.need for part in select.specify(call).with_parts())
    return reason if any(x.covers(refused) and not capacity.covers(x) for x in needs) else None
