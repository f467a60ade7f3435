"""Write junit.xml, which a CI server shows on its test page."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from npu_kit.judging.result import Verdict
from npu_kit.runs.folder import doubts_of, read_about, replacing
from npu_kit.runs.records import Record, line_of, read_records, stub_of, title_of

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _tag(record: Record, strict: bool) -> str | None:
    verdict = record["verdict"]
    return {"error": "error", "unsupported": "skipped"}.get(
        verdict, "failure" if Verdict(verdict).fails_run(strict) else None
    )


def _test_case(record: Record, strict: bool) -> Element:
    stub, cause = stub_of(record), record.get("cause") or record["verdict"]
    case = Element(
        "testcase", classname=f"npu_kit.{stub.op}", name=title_of(record), time=f"{record.get('seconds', 0):.3f}"
    )
    again = [record.get("source"), record.get("entry"), line_of(record)]
    details = "\n".join(map(str, filter(None, [cause, *record.get("notes", ()), *again, record.get("notebook")])))
    if tag := _tag(record, strict):
        SubElement(case, tag, type=record["verdict"], message=cause).text = details
    said = [f"known ({Verdict.KNOWN.meaning}): {details}"] * (record["verdict"] == "known" and not tag)
    said += [f"sensitivity: {record['sensitivity']}"] if record.get("sensitivity") else []
    if said := said + ["This ran on an emulated device: it is no evidence about hardware."] * stub.emulated:
        SubElement(case, "system-out").text = "\n".join(said)
    return case


def _lines(folder: Path) -> Iterator[str]:
    about, tags = read_about(folder), Counter[str | None]()
    strict, seconds, emulated = bool(about.get("strict")), 0.0, False
    devices: dict[str, None] = {}
    for record in read_records(folder):
        tags[_tag(record, strict)] += 1
        seconds += record.get("seconds", 0)
        devices[stub_of(record).environment["device"]] = None
        emulated |= bool(record.get("emulated"))
    doubts = doubts_of(about, tags.total())
    if tags.total() == tags["skipped"] and not doubts:
        doubts = ["Nothing was judged."]
    tags["failure"] += len(doubts)
    counts = f'tests="{tags.total()}" failures="{tags["failure"]}" errors="{tags["error"]}" skipped="{tags["skipped"]}"'
    yield '<?xml version="1.0" encoding="utf-8"?>'
    yield f'<testsuites><testsuite name="npu_kit{" (emulated)" * emulated}" {counts} time="{seconds:.3f}">'
    properties = Element("properties")  # Jenkins's schema allows none within a case
    facts = [("device", device) for device in devices] + [("emulated", "true")] * emulated
    properties.extend([Element("property", name=name, value=value) for name, value in facts])
    yield from [tostring(properties, "unicode")] * bool(facts)
    names = Counter[str]()
    for record in read_records(folder):
        case = _test_case(record, strict)
        names[name := case.attrib["name"]] += 1
        case.set("name", name + f" ({names[name]})" * (names[name] > 1))  # GitLab shows only the first of a name
        yield tostring(case, "unicode")
    for number, doubt in enumerate(doubts, 1):
        case = Element("testcase", classname="npu_kit", name="the run as a whole" + f" ({number})" * (number > 1))
        SubElement(case, "failure", type=Verdict.INCONCLUSIVE, message=doubt)
        yield tostring(case, "unicode")
    yield "</testsuite></testsuites>"


def write_junit(folder: Path) -> Path:
    """Write the folder's junit.xml from its results.jsonl and run.json, and return its path."""
    with replacing(folder / "junit.xml") as file:
        file.writelines(_NOT_XML.sub("\ufffd", line).encode() + b"\n" for line in _lines(folder))
    return folder / "junit.xml"
