from fabricsim.spec.files import check_output
from fabricsim.spec.json_files import read_json

__all__ = ["check_output", "read_json"]
