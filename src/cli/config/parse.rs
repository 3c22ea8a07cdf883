//! Reads TOML, and words its mistakes for the person who made them.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::cli::{
    Result,
    error::fail,
    input::{line_at, lookalike, read_text},
    output::printable,
};

const SIMILAR: f64 = 0.8;

/// What an error may repeat of the file. None shows a whole line, which could hold a password.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quoting {
    Values,
    Nothing,
}

pub fn file<T: DeserializeOwned>(path: &Path, quoting: Quoting) -> Result<T> {
    let text = read_text(path)?;
    toml::from_str(&text).or_else(|error| {
        let why = printable(&explain(error.message(), quoting));
        // What the file as a whole lacks is on no line.
        match error.span().filter(|_| !error.message().starts_with("missing field")) {
            Some(span) => {
                let number = line_at(text.as_bytes(), span.start);
                let hint = text.lines().nth(number - 1).and_then(lookalike);
                let hint = hint.map(|hint| format!(" ({hint})")).unwrap_or_default();
                fail!("{}, line {number}: {why}{hint}", path.display())
            }
            None => fail!("{}: {why}", path.display()),
        }
    })
}

fn explain(message: &str, quoting: Quoting) -> String {
    // serde quotes the offender first, and then each name that it knows.
    let mut names = message.split('`').skip(1).step_by(2);
    let expected = message.rsplit_once(", expected ").map(|(_, expected)| expected);
    if message.starts_with("unknown field") {
        let (found, known) = (names.next().unwrap_or_default(), names);
        let scored = known.map(|name| (strsim::jaro_winkler(&found.to_lowercase(), name), name));
        let nearest =
            scored.filter(|(score, _)| *score > SIMILAR).max_by(|a, b| a.0.total_cmp(&b.0));
        match (nearest, quoting) {
            (_, Quoting::Nothing) => format!("unknown option; use {}", expected.unwrap_or("none")),
            (Some((_, name)), _) => format!("unknown option `{found}`; did you mean `{name}`?"),
            (None, _) => format!(
                "unknown option `{found}` in this section; top-level options go above the first \
                 [section]"
            ),
        }
    } else if message.starts_with("missing field") {
        format!("the option `{}` is missing", names.next().unwrap_or_default())
    } else if let Some(expected) = expected.filter(|_| message.starts_with("invalid type")) {
        match expected {
            "a sequence" => "the value must be a list in [brackets]".into(),
            _ if expected == "a map" || expected.starts_with("struct") => {
                "this must be a [section], not a value".into()
            }
            _ if expected.starts_with(['u', 'i']) => "the value must be a whole number".into(),
            "f64" => "the value must be a number".into(),
            "a duration" => "the value must be a duration in quotes, like \"30s\"".into(),
            _ => format!("the value must be {expected}"),
        }
    } else if message.contains("socket address") {
        "write an IP address and a port, like \"127.0.0.1:7401\"".into()
    } else {
        message.replace("variant", "value")
    }
}
