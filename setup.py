"""Ships the top-level configs and tools directories inside the package. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=['mmseg_osuda', 'mmseg_osuda.*']), 'mmseg_osuda.configs', 'mmseg_osuda.tools'],
    package_dir={'mmseg_osuda.configs': 'configs', 'mmseg_osuda.tools': 'tools'},
    package_data={
        'mmseg_osuda.configs': ['**/*.py', '**/*.md'],
        'mmseg_osuda.reports': ['*.html', '*.css', '*.js'],
        'mmseg_osuda.tools': ['*.sh'],
    },
    py_modules=['mmseg_osuda_launcher'],
    include_package_data=False,
)
