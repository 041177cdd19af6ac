//! Deserializers that keep only what a decision needs, so that what is read stays in proportion to the
//! limits here, whatever the size of the object.

use std::{borrow::Cow, collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

/// Kubernetes' own limit for all of an object's annotations, which it checks only after admission.
const MAX_KEPT_BYTES: usize = 256 << 10;

/// Whether `error` is about a limit. serde keeps only an error's text, and each of ours contains these words.
pub fn is_past_a_limit(error: &impl fmt::Display) -> bool {
    error.to_string().contains(" limit of ")
}

/// A string that is copied only if it has escapes.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The entries of a map of strings whose keys pass `keep`. `None` stands for `null`.
pub fn entries<'de, D: Deserializer<'de>>(
    deserializer: D,
    keep: impl Fn(&str) -> bool,
) -> Result<Option<BTreeMap<String, String>>, D::Error> {
    struct EntriesVisitor<F>(F);

    impl<'de, F: Fn(&str) -> bool> Visitor<'de> for EntriesVisitor<F> {
        type Value = Option<BTreeMap<String, String>>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let (mut kept, mut bytes) = (BTreeMap::new(), 0);
            while let Some(Text(key)) = map.next_key()? {
                if !self.0(&key) {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
                let value: String = map.next_value()?;
                bytes += key.len() + value.len();
                if bytes > MAX_KEPT_BYTES {
                    return Err(A::Error::custom(format!(
                        "the labels or annotations are larger than the limit of {} KiB",
                        MAX_KEPT_BYTES >> 10
                    )));
                }
                kept.insert(key.into_owned(), value);
            }
            Ok(Some(kept))
        }
    }
    deserializer.deserialize_any(EntriesVisitor(keep))
}

/// Hands each item of a list to `add`, which can refuse it with a reason. `None` stands for `null`.
pub fn fold<'de, D: Deserializer<'de>, T: Deserialize<'de>, S: Default, R: fmt::Display>(
    deserializer: D,
    add: impl Fn(&mut S, T) -> Result<(), R>,
) -> Result<Option<S>, D::Error> {
    struct Fold<F, T, S>(F, PhantomData<(T, S)>);

    impl<'de, T: Deserialize<'de>, S: Default, R: fmt::Display, F: Fn(&mut S, T) -> Result<(), R>>
        Visitor<'de> for Fold<F, T, S>
    {
        type Value = Option<S>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
            let mut state = S::default();
            while let Some(item) = items.next_element()? {
                self.0(&mut state, item).map_err(A::Error::custom)?;
            }
            Ok(Some(state))
        }
    }
    deserializer.deserialize_any(Fold(add, PhantomData))
}

/// A list of at most `LIMIT` items.
pub fn list<'de, const LIMIT: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<Vec<T>>, D::Error> {
    fold(deserializer, |list: &mut Vec<T>, item| {
        list.push(item);
        if list.len() > LIMIT { Err(TooMany(LIMIT)) } else { Ok(()) }
    })
}

#[derive(Debug, thiserror::Error)]
#[error("a list is longer than Gatehouse's limit of {0} items")]
struct TooMany(usize);
