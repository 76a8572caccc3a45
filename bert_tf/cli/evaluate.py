"""`bert-tf evaluate`"""

import json
import sys

from absl import flags

from bert_tf.cli.files import DEV, check_not_input, load_model, read_labelled, sources, with_further_files
from bert_tf.cli.reports import check_picture, class_table, draw_confusion, write_mistakes
from bert_tf.errors import InputError
from bert_tf.tasks.tag import Tagging


def run(values: flags.FlagValues) -> None:
    if values.confusion_matrix:
        check_picture(values.confusion_matrix)
    model = load_model(values)
    task = model.task
    if values.confusion_matrix and not task.has_classes:
        raise InputError("--confusion_matrix needs a classifier or a tagger")
    if values.raw_text and not isinstance(task, Tagging):
        raise InputError(f'--raw_text is for taggers, and this model\'s task is "{task.name}"')
    files = [read_labelled(source, type(task)) for source in sources(values.data, DEV, values, task)]
    for output in filter(None, (values.confusion_matrix, values.mistakes)):
        if len(files) > 1:
            raise InputError("--confusion_matrix and --mistakes describe one file, so give one --data")
        check_not_input(output, files[0].source)

    reports = []
    for file, data in [(file, file.checked_by(model)) for file in files]:
        reports.append((task.raw_text_report if values.raw_text else task.report)(model, data.columns, data.truths))
        if reports[-1].classes:
            print(f"{file.source.path}\n{class_table(reports[-1].classes)}", file=sys.stderr)
    print(json.dumps(with_further_files(files, [report.metrics for report in reports])), flush=True)
    if values.confusion_matrix:
        draw_confusion(reports[0].confusion, values.confusion_matrix)
    if values.mistakes:
        write_mistakes(reports[0].mistakes, files[0], values.mistakes)
