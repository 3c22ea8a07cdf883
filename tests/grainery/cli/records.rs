use super::support::{records, sites};

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    let clean = records(3);
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: [Vec<u8>; _] = [
        format!("\u{feff}{clean}").into(),
        clean.replace('\n', "\r\n").into(),
        format!("\n{}", clean.replace('\n', " \t\n\r\n  ")).into(),
        clean.trim_end().into(),
        clean.replace('{', "\u{feff}{").into(),
        clean.replace('à', "\\u00e0").replace(": ", ":").into(),
        utf16,
    ];
    for (number, content) in saved.into_iter().enumerate() {
        let tree = format!("copy{number}");
        a.run(["import", &tree]).arg(a.write("records.jsonl", content)).ok();
        assert_eq!(a.run(["scan", &tree]).ok(), clean, "{tree}");
    }
}

#[test]
fn scan_prints_what_import_reads() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    let given = r#"
        {"key": "big", "value": 123456789012345678901234567890.10}
        {"value": {"b": [1,2], "a": null}, "key": "json"}
        {"key": "null", "value": "an earlier line"}
        {"key": "null", "value": null, "expires_at": null}
        {"key": "past", "value": "", "expires_at": "1960-01-01T00:00:00Z"}
        {"key": "text", "value": null, "value_base64": "aGk=", "expires_at": "2201-01-01T02:00:00+02:00"}
        {"key_base64": "/w==", "value_base64": "/gA="}"#;
    let printed = r#"{"key": "big", "value": "123456789012345678901234567890.10"}
{"key": "json", "value": "{\"b\": [1,2], \"a\": null}"}
{"key": "null", "value": "null"}
{"key": "text", "value": "hi", "expires_at": "2201-01-01T00:00:00.000Z"}
{"key_base64": "/w==", "value_base64": "/gA="}
"#;
    let counters = "{\"key\": \"down\", \"value\": -3}\n{\"key\": \"up\", \"value\": 7}\n";
    let sets = "{\"key\": \"k\", \"value\": \"x\"}\n{\"key\": \"k\", \"value\": \"y\"}\n";
    for (tree, given, printed) in [
        ("cities", given, printed),
        ("copy", printed, printed),
        ("visits", counters, counters),
        ("visits", counters, counters),
        ("tags", sets, sets),
    ] {
        a.run(["import", tree, "-"]).input(given).ok();
        assert_eq!(a.run(["scan", tree]).ok(), printed);
    }
}

#[test]
fn the_later_line_wins_across_batches() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    let lines = (0..40).map(|n| format!("{{\"key\": \"k\", \"value\": \"{n:060000}\"}}\n"));
    a.run(["import", "cities", "-"]).input(lines.collect::<String>()).ok();
    assert_eq!(a.run(["get", "cities", "k"]).ok().trim_start_matches('0'), "39");
}

#[test]
fn one_bad_line_is_named_and_nothing_is_written() {
    let [a] = sites(["a"]);
    let _server = a.serve();
    let long_key = format!(r#"{{"key": "{}", "value": 1}}"#, "k".repeat(4097));
    let deep = format!(r#"{{"key": "k", "value": {}"#, "[".repeat(100_000));
    let bad: [(&[u8], &str); _] = [
        (b"key,value", "not a JSON object"),
        (br#"["k", "v"]"#, "not a JSON object"),
        (br#"{"key": "k", "value": 1},"#, "more follows"),
        (br#"{'key': 'k'}"#, "not valid JSON"),
        ("{“key”: 1}".as_bytes(), "curly quote"),
        (br#"{"key": "k"}"#, "no `value`"),
        (br#"{"key": 7, "value": 1}"#, "`key` is not a string"),
        (br#"{"key": "k", "key": "j", "value": 1}"#, "duplicate field `key`"),
        (br#"{"key": "k", "value": 1, "expire_at": 1}"#, "unknown field `expire_at`"),
        (br#"{"key": "k", "value": 1, "expires_at": "2031-05-17T09:30:00"}"#, "with a zone"),
        (br#"{"key": "k", "value": 1, "value_base64": ""}"#, "keep one"),
        (br#"{"key": "k", "value_base64": "*"}"#, "base64"),
        (br#"{"key": "\ud800", "value": 1}"#, "no character"),
        (b"{\"key\": \"caf\xe9\", \"value\": 1}", "not UTF-8"),
        (long_key.as_bytes(), "the limit is 4096"),
        (deep.as_bytes(), "cut short"),
    ];
    for (line, cause) in bad {
        let file = a.write("bad.jsonl", [records(2).as_bytes(), b"\n", line].concat());
        a.run(["import", "cities"]).arg(file).fails(&["bad.jsonl, line 4", cause, "Nothing was"]);
    }
    let late = records(20_000) + "oops";
    a.run(["import", "cities", "-"]).input(late).fails(&["standard input, line 20001"]);
    a.run(["import", "visits", "-"]).input("{\"key\": \"k\", \"value\": 1.5}").fails(&["integer"]);
    a.run(["import", "cities", "absent.jsonl"]).fails(&["cannot read absent.jsonl"]);
    assert_eq!(a.run(["scan", "cities"]).ok(), "");
}
