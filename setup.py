"""Ships the top-level configs/ folder inside the wheel, as asyncrl.configs."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["asyncrl", "asyncrl.*"]), "asyncrl.configs"],
    package_dir={"asyncrl.configs": "configs"},
    package_data={
        "asyncrl": ["py.typed", "*.pyi", "registry/web/templates/*"],
        "asyncrl.configs": ["*.yaml", "**/*.yaml"],
    },
)
