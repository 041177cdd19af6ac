//! Limits the writes to each object, for when another controller keeps undoing them.

use std::time::Instant;

use crate::recent::Recent;

const MAX_WRITES_A_MINUTE: u32 = 20;

#[derive(Default)]
pub struct WriteLimit(Recent<60>);

#[derive(Debug, thiserror::Error)]
#[error(
    "something else keeps changing it, so Gatehouse limits its repairs to {MAX_WRITES_A_MINUTE} a minute; is another controller, such as cert-manager, managing it too?"
)]
pub struct TooManyWrites;

impl WriteLimit {
    pub fn take(&self, object: &str, now: Instant) -> Result<(), TooManyWrites> {
        if self.0.add(object, now) > MAX_WRITES_A_MINUTE { Err(TooManyWrites) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_contested_object_is_written_again_after_a_minute() {
        let (limit, now) = (WriteLimit::default(), Instant::now());
        assert_eq!((0..300).filter(|_| limit.take("contested", now).is_ok()).count(), 20);
        assert!(
            limit.take("other", now).is_ok() && limit.take("contested", now + Duration::from_mins(1)).is_ok()
        );
    }
}
