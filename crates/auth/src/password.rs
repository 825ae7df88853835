//! Salted password hashes, stored in SCRAM's form so that both PLAIN and SCRAM can be checked.

use std::borrow::Cow;
use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

/// The PBKDF2 iteration count. A SCRAM client repeats this work on every connection, so the count
/// is lower than a web site would use.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(10_000).unwrap();
const SCHEME: &str = "SCRAM-SHA-256";
const SALT_SIZE: usize = 16;

type Key = [u8; digest::SHA256_OUTPUT_LEN];

/// A password's SCRAM keys (RFC 5802, section 3). The text form is that of RFC 5803, which
/// PostgreSQL also uses.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PasswordHash {
    pub(super) iterations: NonZeroU32,
    pub(super) salt: Vec<u8>,
    pub(super) stored_key: Key,
    pub(super) server_key: Key,
}

impl PasswordHash {
    /// Hashes `password` with a random salt, or says why the password is not acceptable.
    pub fn new(password: &str) -> Result<Self, &'static str> {
        match stringprep::saslprep(password) {
            Ok(prepared) if prepared.is_empty() => Err("the password is empty"),
            // Such a space is probably a mistake, and some clients would trim it.
            Ok(prepared) if prepared.trim() != prepared => {
                Err("the password begins or ends with a space")
            }
            Ok(prepared) => {
                Ok(Self::derive(&prepared, rand::random::<[u8; SALT_SIZE]>().into(), ITERATIONS))
            }
            Err(_) => Err("the password has a character that SASL forbids, such as a tab or emoji"),
        }
    }

    /// Returns a hash for a name that has no password. It looks real and is the same on every call,
    /// but no password matches it.
    pub(super) fn decoy(seed: &str, name: &str) -> Self {
        let salt = sign(seed.as_bytes(), name.as_bytes())[..SALT_SIZE].into();
        Self {
            iterations: ITERATIONS,
            salt,
            stored_key: Key::default(),
            server_key: Key::default(),
        }
    }

    /// Returns whether `password` matches. This takes milliseconds of processor time.
    pub(super) fn matches(&self, password: &str) -> bool {
        let tried = Self::derive(&prepared(password), self.salt.clone(), self.iterations);
        tried.stored_key.ct_eq(&self.stored_key).into()
    }

    fn derive(password: &str, salt: Vec<u8>, iterations: NonZeroU32) -> Self {
        let (mut salted, algorithm) = (Key::default(), pbkdf2::PBKDF2_HMAC_SHA256);
        pbkdf2::derive(algorithm, iterations, &salt, password.as_bytes(), &mut salted);
        let stored_key = key(digest::digest(&digest::SHA256, &sign(&salted, b"Client Key")));
        Self { iterations, salt, stored_key, server_key: sign(&salted, b"Server Key") }
    }
}

/// Normalizes a password with SASLprep, so that it is the same in either protocol and however its
/// characters were composed.
fn prepared(password: &str) -> Cow<'_, str> {
    stringprep::saslprep(password).unwrap_or(password.into())
}

pub(super) fn sign(secret: &[u8], text: &[u8]) -> Key {
    key(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), text))
}

fn key(hash: impl AsRef<[u8]>) -> Key {
    hash.as_ref().try_into().expect("a SHA-256 digest has 32 bytes")
}

impl From<PasswordHash> for String {
    fn from(PasswordHash { iterations, salt, stored_key, server_key }: PasswordHash) -> Self {
        let [salt, stored, server] =
            [&salt[..], &stored_key, &server_key].map(|part| BASE64_STANDARD.encode(part));
        format!("{SCHEME}${iterations}:{salt}${stored}:{server}")
    }
}

impl TryFrom<String> for PasswordHash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let parts: Vec<_> = text.split(['$', ':']).collect();
            let [SCHEME, iterations, salt, stored, server] = parts[..] else { return None };
            let bytes = |part| BASE64_STANDARD.decode(part).ok();
            Some(Self {
                iterations: iterations.parse().ok()?,
                salt: bytes(salt)?,
                stored_key: bytes(stored)?.try_into().ok()?,
                server_key: bytes(server)?.try_into().ok()?,
            })
        };
        parse().ok_or("expected a hash, as `ferrymq user passwd` writes it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_password_fits_however_it_is_composed() {
        let hash = PasswordHash::try_from(String::from(PasswordHash::new("caf\u{e9}").unwrap()));
        let hash = hash.unwrap();
        assert!(hash.matches("caf\u{e9}") && hash.matches("cafe\u{301}"));
        assert!(!hash.matches("cafe") && !hash.matches(""));
    }

    #[test]
    fn each_hash_has_its_own_salt() {
        assert_ne!(PasswordHash::new("a").unwrap().salt, PasswordHash::new("a").unwrap().salt);
    }
}
