package ferrymq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSSecurityException;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.command.ActiveMQMessage;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Tests logins and permissions as an ActiveMQ program sees them. */
class SecurityTest extends OpenWireTest {
  private static final String ANN = "jms.userName=ann&jms.password=secret";
  private static final String BOB = "jms.userName=bob&jms.password=secret";

  @BeforeEach
  void addUsers() throws Exception {
    broker.addUser("ann", "secret", "--send", "orders", "--consume", ">");
    broker.addUser("bob", "secret", "--consume", "prices");
  }

  @ParameterizedTest
  @ValueSource(strings = {"%s", "failover:(%s)"})
  void aWrongPasswordIsASecurityException(String form) {
    var factory = new ActiveMQConnectionFactory("ann", "wrong", form.formatted(url()));
    assertThrows(JMSSecurityException.class, () -> start(factory.createConnection()));
  }

  @Test
  void aMissingPermissionIsASecurityExceptionThatNamesIt() throws Exception {
    var bob = session(BOB);
    assertRefused(JMSSecurityException.class, "no send permission", () -> bob.createProducer(queue));
    assertRefused(JMSSecurityException.class, "no consume", () -> bob.createConsumer(queue));
    var anonymous = bob.createProducer(null);
    assertThrows(JMSSecurityException.class, () -> anonymous.send(topic, bob.createMessage()));
    anonymous.send(topic, bob.createMessage(), DeliveryMode.NON_PERSISTENT, 4, 0);
    while (!(next(errors) instanceof JMSSecurityException)) {
      // The connection from before there were users has been closed, with an error of its own.
    }
    bob.createConsumer(topic);
  }

  @Test
  void theUserIdIsTheLoginWhateverTheSenderClaims() throws Exception {
    session = session(ANN);
    var forged = session.createTextMessage("forged");
    ((ActiveMQMessage) forged).setUserID("bob");
    send(queue, forged);
    assertEquals("ann", receive(session.createConsumer(queue)).getStringProperty("JMSXUserID"));
  }
}
