"""The package's version. An editable install's metadata would keep the one that it was installed at."""

VERSION = '0.3.0'
