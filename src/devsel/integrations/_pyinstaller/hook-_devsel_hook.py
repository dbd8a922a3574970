"""The guard's libraries and the layer's manifest go into a bundle as they are."""

from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs

binaries = collect_dynamic_libs("_devsel_hook")
datas = collect_data_files("_devsel_hook", subdir="native")
