"""junit.xml, for a CI server's test page."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from npu_kit.judging.result import Verdict
from npu_kit.runs.folder import replacing
from npu_kit.runs.records import Record, read_records, stub_of

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _tag(record: Record, strict: bool) -> str | None:
    verdict = record["verdict"]
    return {"error": "error", "unsupported": "skipped"}.get(
        verdict, "failure" if Verdict(verdict).fails_run(strict) else None
    )


def _test_case(record: Record, strict: bool) -> Element:
    stub, cause = stub_of(record), record.get("cause") or record["verdict"]
    name = " in ".join(filter(None, [stub.title, record.get("module")]))
    case = Element("testcase", classname=f"npu_kit.{stub.op}", name=name, time=f"{record.get('seconds', 0):.3f}")
    # A watched call has inputs of its own, which the case's keywords would not draw again.
    again = [record.get(key) for key in ("source", "entry", "saved")] if "saved" in record else [stub.as_python()]
    story = "\n".join(map(str, filter(None, [cause, *record.get("notes", ()), *again, record.get("notebook")])))
    properties = SubElement(case, "properties")
    facts = {"device": stub.environment["device"], "sensitivity": record.get("sensitivity")}
    for key, value in (facts | {"emulated": "true" if stub.emulated else None}).items():
        properties.extend([Element("property", name=key, value=str(value))] * (value is not None))
    if tag := _tag(record, strict):
        SubElement(case, tag, type=record["verdict"], message=cause).text = story
    said = [f"known: {story}"] * (record["verdict"] == "known" and not tag)
    if said := said + ["This ran on an emulated device: it is no evidence about hardware."] * stub.emulated:
        SubElement(case, "system-out").text = "\n".join(said)
    return case


def _lines(folder: Path, strict: bool, doubts: Sequence[str]) -> Iterator[str]:
    tags = Counter[str | None](["failure"] * len(doubts))
    seconds, emulated = 0.0, False
    for record in read_records(folder):
        tags[_tag(record, strict)] += 1
        seconds += record.get("seconds", 0)
        emulated |= bool(record.get("emulated"))
    counts = f'tests="{tags.total()}" failures="{tags["failure"]}" errors="{tags["error"]}" skipped="{tags["skipped"]}"'
    yield '<?xml version="1.0" encoding="utf-8"?>'
    yield f'<testsuites><testsuite name="npu_kit{" (emulated)" * emulated}" {counts} time="{seconds:.3f}">'
    yield from (tostring(_test_case(record, strict), "unicode") for record in read_records(folder))
    for doubt in doubts:
        case = Element("testcase", classname="npu_kit", name="the run as a whole")
        SubElement(case, "failure", type=Verdict.INCONCLUSIVE, message=doubt)
        yield tostring(case, "unicode")
    yield "</testsuite></testsuites>"


def write_junit(folder: Path, strict: bool = False, doubts: Sequence[str] = ()) -> Path:
    """`doubts` say why the run is no pass, whatever its cases are."""
    with replacing(folder / "junit.xml") as file:
        file.writelines(_NOT_XML.sub("\ufffd", line).encode() + b"\n" for line in _lines(folder, strict, doubts))
    return folder / "junit.xml"
