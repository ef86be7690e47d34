"""A suite on torch's own test case, which knows nothing of this project."""

import watched
from torch.testing._internal.common_distributed import MultiProcessTestCase


class TestTraining(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_steps(self):
        watched.main(self.rank, ["healthy", "hung"], self.file_name)
