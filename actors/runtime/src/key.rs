//! A grain's identity: its type's name and its key.

use std::{borrow::Cow, fmt, hash::Hash};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The longest key, in its text form, that a grain can have.
pub const MAX_GRAIN_KEY_BYTES: usize = 1024;

/// A grain's identity in text form, as storage, traces and other silos know it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GrainId {
    /// The name of the grain's type.
    pub kind: Cow<'static, str>,
    /// The key, as [`Key::to_text`] writes it.
    pub key: String,
}

impl fmt::Display for GrainId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.key.escape_debug())
    }
}

/// What tells grains of one type apart: a string, an integer, a UUID, `()`, or a tuple of these.
///
/// ```
/// use grainery_runtime::Key;
///
/// let key = ("a/b".to_owned(), 7_u64);
/// assert_eq!(key.to_text(), "a%2Fb/7");
/// assert_eq!(Key::from_text("a%2Fb/7"), Some(key));
/// ```
pub trait Key: Clone + Eq + Hash + Send + Sync + 'static {
    /// The stored form. Different keys must give different text.
    fn to_text(&self) -> String;

    /// The inverse of [`to_text`](Self::to_text).
    fn from_text(text: &str) -> Option<Self>;
}

macro_rules! keys_by_display {
    ($($key:ty),*) => {$(
        impl Key for $key {
            fn to_text(&self) -> String {
                self.to_string()
            }

            fn from_text(text: &str) -> Option<Self> {
                text.parse().ok()
            }
        }
    )*};
}

keys_by_display!(String, Uuid, u8, u16, u32, u64, u128, i8, i16, i32, i64, i128);

impl Key for () {
    fn to_text(&self) -> String {
        String::new()
    }

    fn from_text(text: &str) -> Option<Self> {
        text.is_empty().then_some(())
    }
}

/// Makes text safe to join with `/`.
pub(crate) fn escape(part: &str) -> String {
    part.replace('%', "%25").replace('/', "%2F")
}

pub(crate) fn unescape(part: &str) -> String {
    part.replace("%2F", "/").replace("%25", "%")
}

macro_rules! tuple_key {
    ($($part:ident $source:ident $index:tt),*) => {
        impl<$($part: Key),*> Key for ($($part,)*) {
            fn to_text(&self) -> String {
                [$(escape(&self.$index.to_text())),*].join("/")
            }

            fn from_text(text: &str) -> Option<Self> {
                let mut parts = text.split('/');
                let key = ($($part::from_text(&unescape(parts.next()?))?,)*);
                parts.next().is_none().then_some(key)
            }
        }

        impl<$($part: Key, $source: IntoKey<$part>),*> IntoKey<($($part,)*)> for ($($source,)*) {
            fn into_key(self) -> ($($part,)*) {
                ($(self.$index.into_key(),)*)
            }
        }
    };
}

tuple_key!(A X 0, B Y 1);
tuple_key!(A X 0, B Y 1, C Z 2);

/// What can be passed where a key of type `K` is wanted: the key, a reference to it, or `&str`
/// for a string.
pub trait IntoKey<K> {
    /// Makes the key.
    fn into_key(self) -> K;
}

macro_rules! into_same_key {
    ($($key:ty),*) => {$(
        impl IntoKey<$key> for $key {
            fn into_key(self) -> $key {
                self
            }
        }
    )*};
}

into_same_key!((), String, Uuid, u8, u16, u32, u64, u128, i8, i16, i32, i64, i128);

impl<K: Key> IntoKey<K> for &K {
    fn into_key(self) -> K {
        self.clone()
    }
}

impl IntoKey<String> for &str {
    fn into_key(self) -> String {
        self.to_owned()
    }
}
