//! Salted password hashes, in the one form that both PLAIN and SCRAM can be checked against.

use std::borrow::Cow;
use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

/// A SCRAM client does this work on every connection, so it cannot be as high as a web site's.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(10_000).unwrap();
const SCHEME: &str = "SCRAM-SHA-256";
const SALT_SIZE: usize = 16;

type Key = [u8; digest::SHA256_OUTPUT_LEN];

/// The keys of RFC 5802, section 3. Its text is that of RFC 5803, as in PostgreSQL.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PasswordHash {
    pub(super) iterations: NonZeroU32,
    pub(super) salt: Vec<u8>,
    pub(super) stored_key: Key,
    pub(super) server_key: Key,
}

impl PasswordHash {
    pub fn new(password: &str) -> Result<Self, &'static str> {
        match stringprep::saslprep(password) {
            Ok(prepared) if prepared.is_empty() => Err("the password is empty"),
            // More likely a slip than meant, and some clients would trim it.
            Ok(prepared) if prepared.trim() != prepared => {
                Err("the password begins or ends with a space")
            }
            Ok(prepared) => {
                Ok(Self::derive(&prepared, rand::random::<[u8; SALT_SIZE]>().into(), ITERATIONS))
            }
            Err(_) => Err("the password has a character that SASL forbids, such as a tab or emoji"),
        }
    }

    /// Stands in for a user who has none. It looks real and stays the same, and nothing fits it.
    pub(super) fn decoy(seed: &str, name: &str) -> Self {
        let salt = sign(seed.as_bytes(), name.as_bytes())[..SALT_SIZE].into();
        Self {
            iterations: ITERATIONS,
            salt,
            stored_key: Key::default(),
            server_key: Key::default(),
        }
    }

    /// Takes milliseconds.
    pub(super) fn fits(&self, password: &str) -> bool {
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

/// So that a password is the same however a keyboard composed it, and in either protocol.
fn prepared(password: &str) -> Cow<'_, str> {
    stringprep::saslprep(password).unwrap_or(password.into())
}

pub(super) fn sign(secret: &[u8], text: &[u8]) -> Key {
    key(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), text))
}

fn key(hash: impl AsRef<[u8]>) -> Key {
    hash.as_ref().try_into().expect("it is from SHA-256")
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
        assert!(hash.fits("caf\u{e9}") && hash.fits("cafe\u{301}"));
        assert!(!hash.fits("cafe") && !hash.fits(""));
    }

    #[test]
    fn each_hash_has_its_own_salt() {
        assert_ne!(PasswordHash::new("a").unwrap().salt, PasswordHash::new("a").unwrap().salt);
    }
}
