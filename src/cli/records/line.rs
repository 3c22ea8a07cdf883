//! One record as one line of JSON.

use std::{
    borrow::Cow,
    io::{self, Write},
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use grainery::tree::{
    Entry, Mode, Value,
    limits::{MAX_KEY_BYTES, MAX_VALUE_BYTES},
};
use serde::{Deserialize, Deserializer};
use serde_json::{error::Category, value::RawValue};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::cli::{input::lookalike, output::printable};

const EXAMPLE: &str = r#"{"key": "Japan/Tokyo", "value": "text"}"#;
/// The end of the year 9999, after which RFC 3339 has no way to write a time.
const LAST_WRITABLE: Duration = Duration::from_secs(253_402_300_799);
const MAX_QUOTED_CHARS: usize = 200;

type Parsed<T> = Result<T, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields<'a> {
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    key_base64: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "even_null")]
    value: Option<&'a RawValue>,
    value_base64: Option<&'a RawValue>,
    expires_at: Option<&'a RawValue>,
}

fn even_null<'a, D: Deserializer<'a>>(field: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(field).map(Some)
}

/// The line's record, or `None` if it is blank.
pub fn parse(line: &[u8], mode: Mode) -> Parsed<Option<Entry>> {
    let line = str::from_utf8(line).map_err(|_| "it is not UTF-8 text; save the file as UTF-8")?;
    // Files that were joined bring their byte-order marks along.
    let line = line.trim_start_matches('\u{feff}').trim_end();
    match line.trim_start().chars().next() {
        None => return Ok(None),
        Some('{') => {}
        Some(_) => return Err(format!("it is not a JSON object; each line is like {EXAMPLE}")),
    }
    let fields: Fields = serde_json::from_str(line).map_err(|error| explain(&error, line))?;
    let key = match (fields.key, fields.key_base64) {
        (Some(key), None) => owned(string("key", key)?),
        (None, Some(encoded)) => decode("key_base64", encoded)?,
        (None, None) => return Err(format!("it has no `key`; each line is like {EXAMPLE}")),
        _ => return Err("it has both `key` and `key_base64`; keep one".into()),
    };
    // Tools that write tables fill the column that does not apply with null.
    let value = fields.value.filter(|it| fields.value_base64.is_none() || it.get() != "null");
    let value = match (value, fields.value_base64) {
        (Some(text), None) if text.get().starts_with('"') => owned(string("value", text)?),
        (Some(json), None) => owned(json.get().into()),
        (None, Some(encoded)) => decode("value_base64", encoded)?,
        (None, None) => return Err(format!("it has no `value`; each line is like {EXAMPLE}")),
        _ => return Err("it has both `value` and `value_base64`; keep one".into()),
    };
    let value = match mode {
        Mode::Lww => Value::Bytes(within("value", value, MAX_VALUE_BYTES)?),
        Mode::OrSet => Value::Member(within("member", value, MAX_KEY_BYTES)?),
        Mode::PnCounter => Value::Counter(counter(&value)?),
    };
    let expires_at = fields.expires_at.map(expiry).transpose()?;
    Ok(Some(Entry { key: within("key", key, MAX_KEY_BYTES)?, value, expires_at }))
}

/// Writes the line that [`parse`] reads back as this entry.
pub fn write(out: &mut impl Write, entry: &Entry) -> io::Result<()> {
    write_field(out, "{\"key", &entry.key)?;
    match &entry.value {
        Value::Bytes(bytes) | Value::Member(bytes) => write_field(out, ", \"value", bytes)?,
        Value::Counter(count) => write!(out, ", \"value\": {count}")?,
    }
    if let Some(time) = entry.expires_at {
        let time = time.min(SystemTime::UNIX_EPOCH + LAST_WRITABLE);
        write!(out, ", \"expires_at\": \"{}\"", humantime::format_rfc3339_millis(time))?;
    }
    out.write_all(b"}\n")
}

fn write_field(out: &mut impl Write, opening: &str, bytes: &[u8]) -> io::Result<()> {
    out.write_all(opening.as_bytes())?;
    match str::from_utf8(bytes) {
        Ok(text) => out.write_all(b"\": ").and_then(|()| Ok(serde_json::to_writer(out, text)?)),
        Err(_) => write!(out, "_base64\": \"{}\"", BASE64_STANDARD.encode(bytes)),
    }
}

fn owned(text: Cow<'_, str>) -> Bytes {
    text.into_owned().into()
}

fn string<'a>(field: &str, json: &'a RawValue) -> Parsed<Cow<'a, str>> {
    match json.get().strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        None => Err(format!("`{field}` is not a string; put it in double quotes")),
        Some(text) if !text.contains('\\') => Ok(text.into()),
        Some(_) => serde_json::from_str::<String>(json.get())
            .map(Cow::Owned)
            .map_err(|_| format!("`{field}` has a \\u escape that stands for no character")),
    }
}

fn decode(field: &str, json: &RawValue) -> Parsed<Bytes> {
    let decoded = BASE64_STANDARD.decode(&*string(field, json)?);
    decoded.map(Into::into).map_err(|why| format!("`{field}` is not standard base64: {why}"))
}

fn counter(value: &[u8]) -> Parsed<i64> {
    let number = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| "the tree holds counters, so `value` must be a 64-bit integer".into())
}

fn expiry(json: &RawValue) -> Parsed<SystemTime> {
    let text = string("expires_at", json).unwrap_or_default();
    let time = OffsetDateTime::parse(&text, &Rfc3339).map_err(|_| {
        "`expires_at` is not a time with a zone, like \"2031-05-17T09:30:00Z\"".to_owned()
    })?;
    // Trees keep milliseconds.
    Ok(time.truncate_to_millisecond().into())
}

fn within(what: &str, bytes: Bytes, limit: usize) -> Parsed<Bytes> {
    match bytes.len() {
        size if size > limit => Err(format!("the {what} has {size} bytes; the limit is {limit}")),
        _ => Ok(bytes),
    }
}

fn explain(error: &serde_json::Error, line: &str) -> String {
    let (message, column) = (error.to_string(), error.column());
    // Its own line number is always 1.
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let cause = printable(&cause.chars().take(MAX_QUOTED_CHARS).collect::<String>());
    match error.classify() {
        Category::Eof => "the record is cut short; each must be whole, on one line".into(),
        Category::Data => cause,
        _ if cause == "trailing characters" => {
            format!("more follows the record at column {column}; put each alone on its line")
        }
        _ => {
            let culprit = line.get(column.saturating_sub(1)..).and_then(|rest| rest.chars().next());
            let hint = culprit.and_then(|culprit| lookalike(&culprit.to_string()));
            format!("it is not valid JSON at column {column}: {}", hint.unwrap_or(&cause))
        }
    }
}
