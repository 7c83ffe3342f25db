//! Reads a connection string as libpq does: a URL or `keyword=value` pairs, completed from the `PG*` variables.
//!
//! A password with a character that should have been escaped spills into the fields after it. So no error here quotes
//! a value, or any word that could be a piece of one.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use crate::{Code, Error, Result};

/// The keywords that are honoured, each with the variable that gives its default.
const HONOURED: &[(&str, Option<&str>)] = &[
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("fallback_application_name", None),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_count", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];

/// To ignore one of these would make a connection other than the one that was asked for.
const REFUSED: &[(&str, Option<&str>)] = &[
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("replication", None),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("service", Some("PGSERVICE")),
    ("sslpassword", None),
];

/// These change nothing, since Section always speaks UTF-8, never compresses and has no GSSAPI.
const IGNORED: &[&str] = &["client_encoding", "gssdelegation", "gsslib", "krbsrvname", "sslcompression"];

pub(super) fn invalid(cause: impl Display) -> Error {
    Error::new(Code::InvalidConfig, format!("`database` cannot be used: {cause}"))
        .next("correct the connection string, or the PG* variable that completes it")
}

fn malformed(cause: &str) -> Error {
    invalid(cause).next("percent-encode special characters in a URL; otherwise put such a value in single quotes")
}

/// It has no `Debug`, because it holds the password.
pub(super) struct Parameters(BTreeMap<String, String>);

impl Parameters {
    pub(super) fn parse(text: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut parameters = Self(BTreeMap::new());
        match text.strip_prefix("postgresql://").or_else(|| text.strip_prefix("postgres://")) {
            Some(url) => parameters.read_url(url)?,
            None => parameters.read_pairs(text)?,
        }
        for (keyword, variable) in HONOURED.iter().chain(REFUSED) {
            if let Some(value) = variable.and_then(&environment) {
                parameters.0.entry((*keyword).to_owned()).or_insert(value);
            }
        }
        if environment("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
            parameters.0.entry("sslmode".to_owned()).or_insert("require".to_owned());
        }
        for (keyword, _) in REFUSED {
            if parameters.get(keyword).is_some() {
                return Err(invalid(format!("`{keyword}` is not supported"))
                    .next("remove it from the connection string, and unset its PG* variable"));
            }
        }
        Ok(parameters)
    }

    /// An empty value asks for the default.
    pub(super) fn get(&self, keyword: &str) -> Option<&str> {
        self.0.get(keyword).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(super) fn list(&self, keyword: &str) -> Vec<&str> {
        self.get(keyword).map_or_else(Vec::new, |value| value.split(',').collect())
    }

    pub(super) fn number<T: FromStr>(&self, keyword: &str) -> Result<Option<T>> {
        let Some(value) = self.get(keyword) else { return Ok(None) };
        value.trim().parse().map(Some).map_err(|_| invalid(format!("`{keyword}` must be a whole number")))
    }

    /// Gives the meaning of a value that must be one of `choices`.
    pub(super) fn choice<T: Copy>(&self, keyword: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(value) = self.0.get(keyword) else { return Ok(None) };
        if let Some((_, meaning)) = choices.iter().find(|(name, _)| name == value) {
            return Ok(Some(*meaning));
        }
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        Err(invalid(format!("`{keyword}` must be one of {}", names.join(", "))))
    }

    fn set(&mut self, keyword: &str, value: String, may_be_secret: bool) -> Result<()> {
        if value.contains('\0') {
            return Err(malformed("it holds a NUL"));
        }
        if keyword == "requiressl" {
            let mode = if value.starts_with('1') { "require" } else { "prefer" };
            self.0.insert("sslmode".to_owned(), mode.to_owned());
        } else if IGNORED.contains(&keyword) || HONOURED.iter().chain(REFUSED).any(|(known, _)| *known == keyword) {
            self.0.insert(keyword.to_owned(), value);
        } else if may_be_secret {
            return Err(malformed("what follows the password is not a connection option"));
        } else {
            return Err(invalid(format!("`{keyword}` is not a connection option that Section knows")));
        }
        Ok(())
    }

    fn read_pairs(&mut self, text: &str) -> Result<()> {
        let mut rest = text.trim_ascii_start();
        let mut follows_password = false;
        while !rest.is_empty() {
            let pair = rest.split_once('=').map(|(keyword, after)| (keyword.trim_ascii_end(), after));
            let Some((keyword, after)) = pair.filter(|(keyword, _)| is_word(keyword)) else {
                return Err(malformed("it is neither a postgres:// URL nor keyword=value pairs"));
            };
            let (value, after) = read_value(after.trim_ascii_start())?;
            self.set(keyword, value, follows_password)?;
            follows_password = keyword.ends_with("password");
            rest = after.trim_ascii_start();
        }
        Ok(())
    }

    /// Reads `[user[:password]@][host[:port][,...]][/dbname][?keyword=value[&...]]`.
    fn read_url(&mut self, url: &str) -> Result<()> {
        let (credentials, rest) = match url.split_once('@') {
            Some((credentials, rest)) if !credentials.contains('/') => (credentials, rest),
            _ => ("", url),
        };
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        // Either a `?password=` was taken for the user, or a password was cut short at an `@` or a `/`.
        if user.contains('?') || location.contains('@') {
            return Err(malformed("its URL has an `@` out of place"));
        }
        let (servers, dbname) = location.split_once('/').unwrap_or((location, ""));
        let (mut hosts, mut ports) = (Vec::new(), Vec::new());
        for server in servers.split(',') {
            let (host, port) = split_port(server)?;
            hosts.push(host);
            ports.push(port);
        }
        let (host, port) = (hosts.join(","), ports.join(","));
        let parts = [("user", user), ("password", password), ("host", &host), ("port", &port), ("dbname", dbname)];
        for (keyword, value) in parts {
            if !value.is_empty() {
                self.set(keyword, percent_decode(value)?, false)?;
            }
        }
        self.read_query(query)
    }

    fn read_query(&mut self, query: &str) -> Result<()> {
        let mut follows_password = false;
        for pair in query.split_terminator('&') {
            let Some((keyword, value)) = pair.split_once('=').filter(|(_, value)| !value.contains('=')) else {
                return Err(malformed("each parameter of its URL must have one `=`"));
            };
            let (keyword, value) = (percent_decode(keyword)?, percent_decode(value)?);
            if keyword == "ssl" && value == "true" {
                // This is JDBC's spelling, which libpq also takes.
                self.set("sslmode", "require".to_owned(), false)?;
            } else {
                self.set(&keyword, value, follows_password || query.contains('@'))?;
            }
            follows_password = keyword.ends_with("password");
        }
        Ok(())
    }
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Takes a bare or single-quoted value from the start of `text`, and gives it with what is left.
fn read_value(text: &str) -> Result<(String, &str)> {
    let is_quoted = text.starts_with('\'');
    let mut characters = text[usize::from(is_quoted)..].chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            None if is_quoted => return Err(malformed("a quote is never closed")),
            None => break,
            Some('\\') => value.extend(characters.next()),
            Some('\'') if is_quoted => break,
            Some(space) if space.is_ascii_whitespace() && !is_quoted => break,
            Some(character) => value.push(character),
        }
    }
    Ok((value, characters.as_str()))
}

fn split_port(server: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Ok(server.split_once(':').unwrap_or((server, "")));
    };
    match bracketed.split_once(']') {
        Some((address, "")) if !address.is_empty() => Ok((address, "")),
        Some((address, rest)) if !address.is_empty() && rest.starts_with(':') => Ok((address, &rest[1..])),
        _ => Err(malformed("an IPv6 host must be written as [address] or [address]:port")),
    }
}

/// Unlike a browser's decoding, this refuses a stray `%`.
fn percent_decode(text: &str) -> Result<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let Some(Ok(byte)) = piece.get(..2).map(hex::decode) else {
            return Err(malformed("a `%` in its URL lacks two hexadecimal digits"));
        };
        bytes.extend(byte);
        bytes.extend(&piece.as_bytes()[2..]);
    }
    String::from_utf8(bytes).map_err(|_| malformed("its URL does not decode to UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        let parameters = Parameters::parse(text, |_| None).unwrap();
        parameters.0.iter().map(|(keyword, value)| format!("{keyword}=<{value}>")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn both_forms_are_read() {
        for (text, expected) in [
            ("postgresql://", ""),
            ("postgres://u:p%40:?@h:1/d%2F", "dbname=<d/> host=<h> password=<p@:?> port=<1> user=<u>"),
            ("postgres://[::1]:1,b,%2Ftmp:3", "host=<::1,b,/tmp> port=<1,,3>"),
            ("postgres://a/?host=b&user=x+y@z&ssl=true&", "host=<b> sslmode=<require> user=<x+y@z>"),
            (r" user = 'a \' b'password=c\ d=e  port=1 port=2", "password=<c d=e> port=<2> user=<a ' b>"),
            ("requiressl=1 host=", "host=<> sslmode=<require>"),
        ] {
            assert_eq!(read(text), expected, "{text}");
        }
    }

    #[test]
    fn no_string_panics() {
        let pieces =
            ["postgres://", "user", "=", "'", "\\", " ", "%", "4", "é", "[", "]", ":", "@", "/", "?", "&", ","];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut text = pieces[random.usize(..2)].to_owned();
            for _ in 0..random.usize(..8) {
                text.push_str(pieces[random.usize(..pieces.len())]);
            }
            if let Err(error) = Parameters::parse(&text, |_| None) {
                assert_eq!(error.code(), Code::InvalidConfig, "{text}");
            }
        }
    }
}
