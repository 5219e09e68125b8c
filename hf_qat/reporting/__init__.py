"""What a run or a saved model shows its user."""

from hf_qat.reporting.card import write_run_card
from hf_qat.reporting.comparison import comparison_table
from hf_qat.reporting.report import REPORT_NAME, write_report
from hf_qat.reporting.run import Gate, Run, Sample
from hf_qat.reporting.table import Result

__all__ = [
    "REPORT_NAME",
    "Gate",
    "Result",
    "Run",
    "Sample",
    "comparison_table",
    "write_report",
    "write_run_card",
]
