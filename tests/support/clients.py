import gradwire


class Recording(gradwire.Client):
    """Keeps the plan of each call that it sends."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.sent = []

    def _call(self, request):
        self.sent.append(request.plan)
        return super()._call(request)

    def _submit(self, request):
        self.sent.append(request.plan)
        return super()._submit(request)
