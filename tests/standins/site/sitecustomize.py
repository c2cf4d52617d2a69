"""Makes torch believe in the stand-in machine, as soon as it is imported."""

import importlib.machinery
import sys


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            importlib.import_module("standin_torch").patch(module)

        spec.loader.exec_module = load_and_patch
        return spec


sys.meta_path.insert(0, AfterTorch())
