//! Timestamps, and the `WHEN` that users type.

use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, Timestamp, ZonedDateTime, civil};

use super::error::{Error, Result};

/// Milliseconds since the Unix epoch.
pub type Millis = i64;

pub fn now() -> Millis {
    Timestamp::now().as_millisecond()
}

/// Gives a local date and time, to the second.
pub fn display(at: Millis) -> String {
    match Timestamp::from_millisecond(at) {
        Ok(at) => at.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string(),
        Err(_) => at.to_string(),
    }
}

/// Reads a future moment: a span from now, a time with an offset, or a local date or time.
pub fn parse_when(text: &str) -> Result<Millis> {
    parse_when_at(text, &ZonedDateTime::now())
}

/// Reads a length of time, such as `10m`. A bare number is seconds.
pub fn parse_span(text: &str) -> Result<Duration> {
    let typed = text.trim().to_lowercase();
    let span =
        typed.parse().map(Duration::from_secs).ok().or_else(|| typed.parse::<SignedDuration>().ok()?.try_into().ok());
    span.filter(|span| (Duration::from_millis(1)..Duration::from_secs(1 << 32)).contains(span))
        .ok_or_else(|| Error::invalid(format!("`{text}` is not a length of time")).next("write it as 90s, 10m or 2h"))
}

/// Reads a date or a time, past or future.
pub(crate) fn parse_date(text: &str) -> Option<Millis> {
    read_date(text.trim(), &TimeZone::system()).map(Timestamp::as_millisecond)
}

/// Year first is unambiguous whatever the separator; 01/02/2030 is not, and is refused.
fn read_date(text: &str, zone: &TimeZone) -> Option<Timestamp> {
    let local = || {
        Some(text.replace('/', "-").parse::<civil::DateTime>().ok()?.to_zoned_datetime(zone.clone()).ok()?.timestamp())
    };
    text.parse().ok().or_else(local)
}

fn parse_when_at(text: &str, now: &ZonedDateTime) -> Result<Millis> {
    let typed = text.trim();
    let at = if let Ok(span) = typed.to_lowercase().parse::<Span>() {
        now.checked_add(span).ok().map(|at| at.timestamp())
    } else {
        let today = || {
            let time = typed.parse::<civil::Time>().ok()?;
            typed.contains(':').then(|| now.date().to_datetime(time))
        };
        read_date(typed, now.time_zone())
            .or_else(|| Some(today()?.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp()))
    };
    let problem = match at {
        Some(at) if at > now.timestamp() => return Ok(at.as_millisecond()),
        Some(_) => "is in the past",
        None => "is not a date, a time or a span",
    };
    Err(Error::invalid(format!("`{text}` {problem}"))
        .next("write a future moment, year first, such as 2030-01-31, 2030-01-31T18:00Z, 90s, 2h or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_spelling_and_refuses_the_ambiguous() {
        let now = "2030-01-01T12:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(TimeZone::UTC);
        let seconds = |text| parse_when_at(text, &now).map(|at| (at - now.timestamp().as_millisecond()) / 1000).ok();
        for (text, expected) in [("90s", 90), ("2H", 7200), (" 7d ", 604_800), ("1 day", 86_400), ("13:00", 3600)] {
            assert_eq!(seconds(text), Some(expected), "{text}");
        }
        for text in ["2030-01-02", "2030/01/02", "2030-01-02 00:00", "2030-01-02T01:00+01:00"] {
            assert_eq!(seconds(text), Some(43_200), "{text}");
        }
        for text in ["01/02/2031", "soon", "", "14", "-5s", "2029-12-31", "2030-02-30"] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }
}
