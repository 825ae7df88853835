package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.Connection;
import jakarta.jms.JMSException;
import jakarta.jms.JMSSecurityException;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/** Tests users and permissions as a JMS program sees them. */
class SecurityTest extends JmsTest {
  @BeforeEach
  void addUsers() throws Exception {
    broker.addUser("ann", "secret", "--send", "orders", "--consume", ">");
    broker.addUser("bob", "secret", "--consume", "prices");
  }

  @Test
  void aMissingPermissionIsASecurityExceptionThatNamesIt() throws Exception {
    var bob = logIn("bob").createSession();
    assertDenied("no send permission", () -> bob.createProducer(queue));
    assertDenied("no consume permission", () -> bob.createConsumer(queue));
    assertDenied("no consume permission", () -> bob.createBrowser(queue).getEnumeration());
    assertDenied(
        "no send permission", () -> bob.createProducer(null).send(topic, bob.createMessage()));
    bob.createConsumer(topic);
  }

  @Test
  void theUserIdIsTheLogin() throws Exception {
    var ann = logIn("ann", "jms.populateJMSXUserID=true").createSession();
    ann.createProducer(queue).send(ann.createMessage());
    var message = ann.createConsumer(queue).receive(TIMEOUT_MS);
    assertEquals("ann", message.getStringProperty("JMSXUserID"));
  }

  @Test
  void aSharedDurableSubscriptionBelongsToItsUser() throws Exception {
    var ann = logIn("ann").createSession();
    ann.createSharedDurableConsumer(topic, "audit").close();
    var bob = logIn("bob").createSession();
    assertDenied("another user's", () -> bob.createSharedDurableConsumer(topic, "audit"));
    assertDenied("another user's", () -> bob.unsubscribe("audit"));
    ann.unsubscribe("audit");
    bob.createSharedDurableConsumer(topic, "audit");
  }

  private Connection logIn(String user, String... options) throws JMSException {
    var login = "jms.username=" + user + "&jms.password=secret";
    return connect(options.length == 0 ? login : login + "&" + String.join("&", options));
  }

  private static void assertDenied(String cause, Executable attempt) {
    var refusal = assertThrows(JMSSecurityException.class, attempt);
    assertTrue(refusal.getMessage().contains(cause), refusal.getMessage());
  }
}
