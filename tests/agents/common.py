from perdure.events import to_json


def offered(request):
    return [spec.name for spec in request.tools]


def read_by(model):
    """All that the model was ever sent."""
    return repr([request.messages for request in model.requests])


def shown(events):
    return repr([to_json(event) for event in events])


async def stored(session, event_type):
    return [event.data async for event in session.events() if event.event_type == event_type]
