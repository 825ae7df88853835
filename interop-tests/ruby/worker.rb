# Answers one request and then resumes a durable subscription, with the `stomp` gem.
# Usage: ruby worker.rb PORT VERSION

require "stomp"

PORT, VERSION = ARGV

def connect
  headers = { "client-id" => "ruby" }
  headers.update("accept-version" => VERSION, "host" => "/") unless VERSION == "1.0"
  hosts = [{ host: "127.0.0.1", port: PORT.to_i, login: "", passcode: "" }]
  Stomp::Connection.new(hosts: hosts, reliable: false, connect_headers: headers)
end

def receive(connection)
  frame = connection.receive
  abort "expected a MESSAGE, and got #{frame.inspect}" unless frame&.command == "MESSAGE"
  frame
end

connection = connect
connection.subscribe("/queue/requests", { ack: "client" }, "requests")
request = receive(connection)
%w[abort commit].each do |ending|
  connection.begin(ending)
  headers = {
    "correlation-id" => request.headers["correlation-id"],
    "class" => 'Shop\Order',
    "word" => "déjà",
    "ending" => ending,
    "content-type" => "application/octet-stream",
    "persistent" => true,
    "transaction" => ending,
  }
  connection.publish(request.headers["reply-to"], request.body, headers)
  id = request.headers[VERSION == "1.2" ? "ack" : "message-id"]
  connection.ack(id, { subscription: request.headers["subscription"], transaction: ending }.compact)
  connection.public_send(ending, ending)
end

durable = { "activemq.subscriptionName" => "news" }
connection.subscribe("/topic/news", durable.dup, "news")
connection.unsubscribe("/topic/news", {}, "news")
connection.publish("/topic/news", "kept")
connection.disconnect(receipt: "closed")

connection = connect
connection.subscribe("/topic/news", durable.dup, "news")
puts receive(connection).body
connection.disconnect(receipt: "closed")
