"""Cases: submission, examination, stored verdicts, examiners' findings, legal holds and exports."""
