from framework.models.loading.fingerprint import fingerprint
from framework.models.loading.mapped import copy_out_of_files
from tests.support import tiny


def test_hashed_weights_are_not_taken_for_a_files_mapping_and_copied():
    model = tiny.model()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    fingerprint(model)
    assert [weight.data_ptr() for weight in copy_out_of_files(model).parameters()] == addresses
