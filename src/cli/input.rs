//! Files and variables that people write.

use std::{
    env,
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{
    Result,
    error::{Attempt, fail},
};

const MAX_TEXT_BYTES: usize = 4 << 20;

/// An environment variable, unless it is blank.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Whether the path stands for standard input or output.
pub fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

/// Opens a file, or for `-` standard input, and gives its length if it has one.
pub fn open(path: &Path) -> Result<(Box<dyn Read + Send>, Option<u64>)> {
    if is_standard(path) {
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path).reading(path)?;
    let metadata = file.metadata().reading(path)?;
    Ok((Box::new(file), metadata.is_file().then_some(metadata.len())))
}

/// Obeys and drops a byte-order mark. Without one, the bytes pass unchanged.
pub fn as_utf8(source: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)
}

/// The whole of a small text file.
pub fn read_text(path: &Path) -> Result<String> {
    let file = as_utf8(File::open(path).reading(path)?);
    let mut bytes = Vec::new();
    file.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).reading(path)?;
    if bytes.len() > MAX_TEXT_BYTES {
        fail!("{} is over {} MiB; is it the right file?", path.display(), MAX_TEXT_BYTES >> 20);
    }
    String::from_utf8(bytes).or_else(|error| {
        let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        fail!("{}, line {line}: it is not UTF-8; save the file as UTF-8", path.display())
    })
}

/// The number of the line that holds an offset.
pub fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// Points out what a word processor or web page puts in place of a space or a quote.
pub fn lookalike(text: &str) -> Option<&'static str> {
    text.chars().find_map(|c| match c {
        '“' | '”' | '‘' | '’' => Some("it has a curly quote; type a straight one"),
        _ if c.is_whitespace() && !c.is_ascii() => {
            Some("it has a no-break space; type a plain one")
        }
        _ => None,
    })
}
