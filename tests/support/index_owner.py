"""A stand-in for the member whose index a `FeedSync` keeps."""


class Owner:
    def __init__(self, index=None):
        self.index = index
        self.statuses = []
        self.following = False

    def note_status(self, status):
        self.statuses.append(status)

    def install(self, index):
        self.index = index

    def apply(self, change):
        self.index.apply(change)

    def note_following(self):
        self.following = True
