//! Tells an AMQP consumer where a dead letter came from, and why it was moved.

use ferrymq_jms::DeadLetter;

use super::annotation::{DEAD_LETTER_REASON, ORIGINAL_DESTINATION, ORIGINAL_EXPIRY};
use super::sections::{MapSection, Sections};
use crate::codec::{DecodeError, SymbolRef, descriptor};

/// Adds the message annotations that every AMQP consumer gets.
pub(super) fn annotate(letter: &DeadLetter, section: &mut MapSection<'_>) {
    section.entry(&SymbolRef(ORIGINAL_DESTINATION), &letter.origin.to_string());
    section.entry(&SymbolRef(DEAD_LETTER_REASON), &letter.reason);
    if let Some(expiry) = letter.expired {
        section.entry(&SymbolRef(ORIGINAL_EXPIRY), &expiry);
    }
}

/// Returns whether [`add_jms_properties`] writes a property of this name, which then replaces the
/// sender's.
pub(super) fn is_jms_property(name: &str) -> bool {
    DeadLetter::JMS_PROPERTIES.contains(&name)
}

/// Adds the application properties that a JMS consumer gets.
pub(super) fn add_jms_properties(letter: &DeadLetter, section: &mut MapSection<'_>) {
    letter.jms_properties().for_each(|(name, value)| section.entry(&name, &&*value));
}

/// Appends an AMQP message's application properties, with those for a JMS consumer.
pub(super) fn write_application_properties(
    letter: &DeadLetter,
    sections: &Sections<'_>,
    out: &mut Vec<u8>,
) -> Result<(), DecodeError> {
    let mut entries = sections.application_properties()?;
    let mut section = MapSection::begin(descriptor::APPLICATION_PROPERTIES, out);
    while let Some((name, value)) = entries.entry()? {
        if !is_jms_property(name.text()?) {
            section.entry(&name, &value);
        }
    }
    add_jms_properties(letter, &mut section);
    section.end();
    Ok(())
}
