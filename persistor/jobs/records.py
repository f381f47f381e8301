"""TRANSITIONAL"""


def record_of(assessment, folder):
    return assessment.stored_record(folder)
